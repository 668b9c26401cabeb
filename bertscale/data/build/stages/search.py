"""The stages that look for the validation text in the training shards that were just written."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from bertscale import storage
from bertscale.data.build.job import ONE_KEY, ShardingJob
from bertscale.data.build.thread_tokenizer import tokenizer_and_encoder
from bertscale.data.manifest import ShardFile
from bertscale.data.overlap import NGRAM_TOKENS, ValidationOverlap, sample_ngrams
from bertscale.data.shards import ShardReader

_ENOUGH_TOKENS = 10_000_000
_SAMPLE_FILE = "validation-ngrams"


def plan_search(job: ShardingJob, receipts: Iterable[str]) -> list[tuple[int, tuple[ShardFile, ...]]]:
    """Sample the validation text, and group the training files to search: one pass, or more of a small corpus."""
    receipts = sorted(set(receipts))
    written = storage.read_each(storage.read_json, receipts)
    files = sorted((ShardFile.from_json(entry) for one in written for entry in one["files"]), key=lambda one: one.path)
    train = [file for file in files if file.path.startswith("train/")]
    validation = _enough([file for file in files if file.path.startswith("validation/")])
    tokenizer, _ = tokenizer_and_encoder(job)
    sample = sample_ngrams((ShardReader(job.output, file).read_verified() for file in validation), tokenizer)
    groups = job.in_groups(_enough(train, at_least=len(train) // job.config.dupe_factor)) if len(sample) else [()]
    storage.write_json(job.work_path("written.json"), receipts)
    storage.write_bytes(job.work_path(_SAMPLE_FILE), sample.tobytes())
    storage.write_json(job.work_path("search.json"), {"tasks": len(groups)})
    return list(enumerate(groups))


def search(job: ShardingJob, groups: Iterable[tuple[ShardFile, ...]]) -> list[tuple[int, str]]:
    """Write which n-grams of the sample these files hold."""
    (files,) = set(groups)  # a runner that retries may deliver it twice
    receipt = job.work_path(f"searched/{files[0].sha256 if files else 'nothing'}.json")
    if not storage.exists(receipt):
        sample = np.frombuffer(storage.read_bytes(job.work_path(_SAMPLE_FILE)), np.uint32)
        overlap = ValidationOverlap(sample.reshape(-1, NGRAM_TOKENS))
        for file in files:
            overlap.search(ShardReader(job.output, file).read_verified())
        storage.write_json(receipt, overlap.is_found.tolist())
    return [(ONE_KEY, receipt)]


def found_share(receipts: Iterable[str]) -> float | None:
    """Return None if the validation text has no n-gram."""
    is_found = np.any(list(storage.read_each(storage.read_json, sorted(set(receipts)))), axis=0)
    return float(is_found.mean()) if is_found.size else None


def _enough(files: Sequence[ShardFile], at_least: int = 1) -> Sequence[ShardFile]:
    totals = itertools.accumulate(file.tokens for file in files)
    return files[: max(at_least, sum(total <= _ENOUGH_TOKENS for total in totals))]
