"""The stage that turns a bucket of documents into shards."""

from collections.abc import Iterable
from dataclasses import asdict

import numpy as np
import pyarrow as pa

from bertscale import storage
from bertscale.config.corpus import ShardConfig
from bertscale.data.build.buckets import BucketInput, KeyRange
from bertscale.data.build.job import ONE_KEY, ShardingJob
from bertscale.data.build.pairs import Bucket, assemble, make_pairs
from bertscale.data.build.spills import BY_KEY, column_sum, read_range
from bertscale.data.build.thread_tokenizer import tokenizer_and_encoder
from bertscale.data.build.versions import check_worker_versions
from bertscale.data.examples import Examples
from bertscale.data.masking import mask
from bertscale.data.shards import write_shard
from bertscale.errors import UserError
from bertscale.text.tokenizer import Tokenizer

_PAIRING_TOKENS = 12_000_000  # of passes paired at once
_MASKING_TOKENS = 250_000  # of examples masked at once, which keeps the arrays in the processor's cache


def write_bucket(job: ShardingJob, inputs: Iterable[BucketInput]) -> list[tuple[int, str]]:
    """Pair, mask and shuffle one bucket, into a shard for each pass."""
    check_worker_versions(job.versions)
    (bucket_input,) = set(inputs)  # a runner that retries may deliver it twice
    keys, listing = bucket_input
    receipt = job.work_path(f"written/{keys.split}-{keys.index:05d}.json")
    if _is_written(job, receipt):
        return [(ONE_KEY, receipt)]

    config = job.config
    tokenizer, _ = tokenizer_and_encoder(job)
    bucket, totals = _load_bucket(job, keys, listing, tokenizer)
    all_passes = range(config.dupe_factor if keys.split == "train" else 1)
    passes_at_once = max(1, _PAIRING_TOKENS // len(bucket.ids))
    totals["random_next"] = 0
    files = []
    for first in range(0, len(all_passes), passes_at_once):
        passes = all_passes[first : first + passes_at_once]
        pairs = make_pairs(bucket, passes, config.max_length, config.short_rate, config.seed, config.pair_task)
        totals["random_next"] += int(pairs["label"].sum())
        for number in passes:
            examples = _masked_examples(bucket, pairs.compress(pairs["pass"] == number), tokenizer, config)
            path = f"{keys.split}/{number:03d}-{keys.index:05d}.arrow"
            file = write_shard(job.output, path, examples, tokenizer.size)
            files.append(asdict(file))
    storage.write_json(receipt, {"totals": totals, "files": files})
    return [(ONE_KEY, receipt)]


def _is_written(job: ShardingJob, receipt: str) -> bool:
    if not storage.exists(receipt):
        return False
    files = storage.read_json(receipt)["files"]
    return all(storage.stat(f"{job.output}/{file['path']}").size == file["bytes"] for file in files)


def _load_bucket(job: ShardingJob, keys: KeyRange, listing: str, tokenizer: Tokenizer) -> tuple[Bucket, dict[str, int]]:
    """Read a bucket's documents from the spills, drop exact duplicates, and count what is left."""
    tables = []
    seen = set()
    found = 0
    for table in read_range(storage.read_json(listing), keys.low, keys.high):
        is_new = []
        for key in zip(table["key"].to_numpy().tolist(), table["key_tail"].to_numpy().tolist(), strict=True):
            is_new.append(key not in seen)
            seen.add(key)
        found += len(table)
        # Copies are dropped as they come, so a page that a crawl met a million times takes no more memory than another.
        tables.append(table.filter(is_new) if job.config.dedupe and not all(is_new) else table)
    if len({key for key, _ in seen}) < (2 if job.config.pair_task == "nsp" else 1):
        raise UserError("By rare chance a bucket got too few documents. Raise shard_tokens= and run again.")
    table = pa.concat_tables(tables).sort_by(BY_KEY)
    del tables, seen
    bucket = Bucket.from_table(table, tokenizer)
    ids = bucket.ids[:-2]  # without [CLS] and [SEP]
    return bucket, {
        keys.split: len(table),
        "duplicate": found - len(table),
        "sentences": len(bucket.bounds) - 1,
        "words": column_sum(table, "words"),
        "tokens": len(ids),
        "unknown_tokens": int(np.count_nonzero(ids == tokenizer.unk_id)),
        "word_starts": int(np.count_nonzero(tokenizer.word_starts(ids))),
    }


def _masked_examples(bucket: Bucket, pairs: np.ndarray, tokenizer: Tokenizer, config: ShardConfig) -> Examples:
    unit = "word" if config.whole_word else "token"
    rows_at_once = max(64, _MASKING_TOKENS // config.max_length)
    parts = []
    for start in range(0, len(pairs), rows_at_once):
        chunk = pairs[start : start + rows_at_once]
        parts.append(mask(assemble(bucket, chunk), chunk["seed"], tokenizer, config.mask_rate, unit))
    return Examples.concatenate(parts)
