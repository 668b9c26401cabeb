"""The stages that copy the tokenized documents to new spills, without the near-duplicates that were found."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from bertscale import storage
from bertscale.data.build.buckets import SAMPLE_KEYS
from bertscale.data.build.documents import count_tokens
from bertscale.data.build.job import ONE_KEY, ShardingJob
from bertscale.data.build.near_duplicates import NearDuplicates
from bertscale.data.build.spills import NUM_KEYS, KeySpan, SpillWriter, even_ranges, read_range
from bertscale.data.build.thread_tokenizer import tokenizer_and_encoder
from bertscale.data.build.tokenized import TokenizedCorpus
from bertscale.data.dropped import EXAMPLES_PER_REASON, EXCERPT_CHARS, DroppedExamples
from bertscale.errors import UserError


def plan_dropping(job: ShardingJob, receipts: Iterable[str]) -> list[tuple[int, KeySpan]]:
    """With every match found, cut the documents' keys into at most `fan_out` ranges."""
    receipts = sorted(set(receipts))
    expected = storage.read_json(job.work_path("compare.json"))["tasks"]
    if len(receipts) != expected:
        raise UserError(f"{len(receipts):,} of {expected:,} tasks looked for near-duplicates. Run the command again.")
    matches = [spill for spills in storage.read_each(storage.read_json, receipts) for spill in spills]
    corpus = TokenizedCorpus.read(job, storage.read_json(job.work_path("tasks.json")))
    wanted = math.ceil(max(corpus.totals["tokens"] / job.spill_tokens, corpus.totals["read"] / job.spill_rows))
    ranges = even_ranges(0, NUM_KEYS, min(max(wanted, 1), job.fan_out))
    storage.write_json(job.work_path("to_drop.json"), {"matches": matches, "spills": corpus.spills})
    storage.write_json(job.work_path("drop.json"), {"tasks": len(ranges)})
    return list(enumerate(ranges))


def drop(job: ShardingJob, ranges: Iterable[KeySpan]) -> list[tuple[int, str]]:
    """Copy the documents of a range of keys that are to be kept, and count the others."""
    (keys,) = set(ranges)  # a runner that retries may deliver it twice
    receipt = job.work_path(f"dropped/{keys.low}.json")
    if not storage.exists(receipt):
        storage.write_json(receipt, _drop_range(job, keys))
    return [(ONE_KEY, receipt)]


def _drop_range(job: ShardingJob, keys: KeySpan) -> dict[str, Any]:
    """Return a receipt like those of tokenizing. Its totals are negative: they take back what was counted there."""
    inputs = storage.read_json(job.work_path("to_drop.json"))
    near_duplicates = NearDuplicates(read_range(inputs["matches"], *keys), job.spill_rows)
    writer = SpillWriter(job.work_path(f"kept/{keys.low}"), job.spill_tokens)
    totals = Counter[str]()
    examples = DroppedExamples()
    lowest_keys = np.zeros(0, np.uint64)
    num_dropped = 0
    for documents in read_range(inputs["spills"], *keys):
        found = near_duplicates.find(documents)
        kept = documents.filter(found < 0)
        writer.add(kept)
        lowest_keys = np.union1d(lowest_keys, kept["key"].to_numpy())[:SAMPLE_KEYS]
        totals.subtract(count_tokens(documents.filter(found >= 0)))
        num_dropped += len(documents) - len(kept)
        for index, row in zip(*np.unique(found, return_index=True), strict=True):
            if 0 <= index < EXAMPLES_PER_REASON:
                note = f"about {near_duplicates.similarity[index]:.2f} similar to another document"
                key = near_duplicates.keys[index].tobytes()
                examples.add("near_duplicate", key, _opening(job, documents.slice(row, 1)), note)
    num_distinct = len(near_duplicates.keys)
    return {
        "totals": totals,
        "dropped": {"near_duplicate": num_distinct, "duplicate": num_dropped - num_distinct},
        "dropped_examples": examples.by_reason,
        "lowest": lowest_keys.tolist(),
        "spills": writer.close(),
    }


def _opening(job: ShardingJob, document: pa.Table) -> str:
    """Decode the start of a document, whose text is no longer at hand."""
    tokenizer, _ = tokenizer_and_encoder(job)
    ids = document["sentences"].combine_chunks().flatten().flatten()
    return tokenizer.decode(ids[:EXCERPT_CHARS].to_pylist())
