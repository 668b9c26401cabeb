"""The stage that adds up what was tokenized, and chooses the hold-out and the buckets."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from bertscale import storage
from bertscale.config.corpus import ShardConfig
from bertscale.data.build.buckets import SAMPLE_KEYS, BucketGroup, plan_buckets
from bertscale.data.build.held_out import LowestKeys
from bertscale.data.build.job import ShardingJob
from bertscale.data.dropped import DroppedExamples
from bertscale.errors import UserError


def plan(job: ShardingJob, task_names: Iterable[str]) -> list[tuple[int, BucketGroup]]:
    """With all the text counted, choose the buckets, in at most `fan_out` groups."""
    totals = Counter[str]()
    dropped = Counter[str]()
    examples = DroppedExamples()
    lowest_keys = np.zeros(0, np.uint64)
    file_keys = LowestKeys()
    spills = []
    faults = []
    receipts = [job.receipt_path(name) for name in sorted(set(task_names))]
    for receipt in storage.read_each(storage.read_json, receipts):
        totals.update(receipt["totals"])
        dropped.update(receipt["dropped"])
        examples.update(receipt.get("dropped_examples", {}))
        lowest_keys = np.union1d(lowest_keys, np.array(receipt["lowest"], np.uint64))[:SAMPLE_KEYS]
        file_keys.update(receipt.get("lowest_by_file", {}))  # a job that an earlier release began has none
        spills += receipt["spills"]
        faults += receipt["faults"]
    if not totals["tokens"] and examples.by_reason:
        reasons = ", ".join(f"{count:,} by {reason}" for reason, count in dropped.most_common() if count)
        raise UserError(f"Every document was dropped: {reasons}.")
    if not totals["tokens"]:
        reason = f" The first fault: {faults[0]}." if faults else ""
        raise UserError(f"The input {', '.join(job.config.input)} holds no text.{reason}")
    _check_pairs(job.config, len(lowest_keys), totals["pairable"] / totals["tokens"])

    buckets = plan_buckets(lowest_keys.tolist(), totals["tokens"], job.config.holdout, job.config.shard_tokens)
    storage.write_json(job.work_path("spills.json"), spills)
    summary = {"totals": totals, "dropped": dropped, "faults": sorted(faults)[:5], "buckets": len(buckets)}
    summary["dropped_examples"] = examples.by_reason
    summary["not_held_out"] = file_keys.not_held_out(buckets, totals["read"])
    storage.write_json(job.work_path("plan.json"), summary)
    group_size = math.ceil(len(buckets) / job.fan_out)
    groups = [tuple(buckets[start : start + group_size]) for start in range(0, len(buckets), group_size)]
    return list(enumerate(groups))


def _check_pairs(config: ShardConfig, documents: int, pairable_share: float) -> None:
    """Refuse a corpus that cannot give pairs. `documents` counts the different ones, exactly where they are few."""
    if config.pair_task != "none" and pairable_share < 0.2:
        raise UserError(
            f"{1 - pairable_share:.0%} of the text is in documents of one sentence, which have no true next sentence. "
            "Set pair_task=none, or keep a document's sentences together: in one record, or for plain text with "
            "layout=file, layout=book or layout=sentences."
        )
    if config.pair_task == "nsp" and documents < 2:
        raise UserError(
            "The corpus has only one document, and next-sentence prediction needs another to draw a random B from. "
            "Set pair_task=sop or pair_task=none, add documents or, for plain text, set layout= to how the file parts "
            "them (lines, sentences or book)."
        )
    if config.pair_task == "nsp" and config.holdout and documents < 4:
        raise UserError(
            f"The corpus has only {documents} different documents. Next-sentence prediction needs two for training "
            "and two for validation. Add documents, or set holdout=0, pair_task=sop or pair_task=none."
        )
