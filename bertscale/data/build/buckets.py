"""Cutting the range of document keys into buckets. Keys are hashes, so each bucket is a random sample of the corpus.

Validation is the lowest keys. So the same documents are held out at every length and seed, and a later phase of
pretraining never trains on what an earlier one validated on.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from bertscale.data.build.spills import KEYS

SAMPLE_KEYS = 1024  # this many of the lowest keys count a small corpus exactly, and a large one to about 3%
_MIN_DOCUMENTS = 32  # expected in a bucket; the chance of fewer than the two that NSP needs is then 4e-13
_SMALL_BUCKET_TOKENS, _ENOUGH_BUCKETS = 1_000_000, 256


@dataclass(frozen=True)
class KeyRange:
    split: str
    index: int  # within the split
    low: int
    high: int


def plan_buckets(lowest_keys: list[int], tokens: int, holdout: float, shard_tokens: int) -> list[KeyRange]:
    """Buckets in the order of their keys. `lowest_keys` are distinct and ascending."""
    is_exact = len(lowest_keys) < SAMPLE_KEYS
    documents = len(lowest_keys) if is_exact else (SAMPLE_KEYS - 1) * KEYS // lowest_keys[-1]
    if not holdout or documents == 1:
        cut = 0
    elif is_exact:
        cut = lowest_keys[1 if documents < 4 else max(2, min(round(holdout * documents), documents - 2))]
    else:
        cut = max(int(holdout * KEYS), lowest_keys[2])

    bucket_tokens = min(shard_tokens, max(_SMALL_BUCKET_TOKENS, tokens // _ENOUGH_BUCKETS))
    buckets = []
    for split, low, high in [("validation", 0, cut), ("train", cut, KEYS)]:
        share = (high - low) / KEYS
        count = max(1, min(math.ceil(tokens * share / bucket_tokens), int(documents * share) // _MIN_DOCUMENTS))
        edges = [low + (high - low) * index // count for index in range(count + 1)]
        buckets += [KeyRange(split, index, *edge) for index, edge in enumerate(pairwise(edges)) if high > low]
    return buckets
