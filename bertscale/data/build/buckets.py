"""Cutting the range of document keys into buckets. Keys are hashes, so each bucket is a random sample of the corpus.

Validation is the lowest keys. So the same documents are held out at every length and seed, and a later phase of
pretraining never trains on what an earlier one validated on.
"""

import math
from dataclasses import dataclass

from bertscale.data.build.spills import NUM_KEYS, even_ranges

SAMPLE_KEYS = 1024  # this many of the lowest keys count a small corpus exactly, and a large one to about 3%
_MIN_DOCUMENTS = 32  # expected in a bucket; the chance of fewer than the two that NSP needs is then 4e-13
_SMALL_BUCKET_TOKENS = 1_000_000
_ENOUGH_BUCKETS = 256  # to keep a cluster busy; past this many, buckets grow until they reach shard_tokens


@dataclass(frozen=True)
class KeyRange:
    """A bucket holds the documents with `low <= key < high`."""

    split: str
    index: int  # within the split
    low: int
    high: int


BucketGroup = tuple[KeyRange, ...]
BucketInput = tuple[KeyRange, str]  # a bucket, and the file that lists the spills which hold its documents


def plan_buckets(lowest_keys: list[int], tokens: int, holdout: float, shard_tokens: int) -> list[KeyRange]:
    """Return the buckets in the order of their keys. `lowest_keys` are distinct and ascending."""
    documents = _estimate_documents(lowest_keys)
    first_train_key = _first_train_key(lowest_keys, holdout)
    bucket_tokens = min(shard_tokens, max(_SMALL_BUCKET_TOKENS, tokens // _ENOUGH_BUCKETS))
    buckets = []
    for split, low, high in [("validation", 0, first_train_key), ("train", first_train_key, NUM_KEYS)]:
        if low == high:
            continue
        fraction = (high - low) / NUM_KEYS
        wanted = math.ceil(tokens * fraction / bucket_tokens)
        possible = int(documents * fraction) // _MIN_DOCUMENTS
        count = max(1, min(wanted, possible))
        ranges = even_ranges(low, high, count)
        buckets += [KeyRange(split, index, start, end) for index, (start, end) in enumerate(ranges)]
    return buckets


def _estimate_documents(lowest_keys: list[int]) -> int:
    """Count the distinct documents: exactly if the sample holds all, and otherwise from how dense its keys are."""
    if len(lowest_keys) < SAMPLE_KEYS:
        return len(lowest_keys)
    return (SAMPLE_KEYS - 1) * NUM_KEYS // lowest_keys[-1]


def _first_train_key(lowest_keys: list[int], holdout: float) -> int:
    """Find where validation ends. Each split gets at least two documents if there are four."""
    sampled = len(lowest_keys)
    if not holdout or sampled == 1:
        return 0
    if sampled >= SAMPLE_KEYS:
        return max(int(holdout * NUM_KEYS), lowest_keys[2])
    if sampled < 4:
        return lowest_keys[1]
    held_out = max(2, min(round(holdout * sampled), sampled - 2))
    return lowest_keys[held_out]
