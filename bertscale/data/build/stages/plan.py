"""The stage that adds up what was tokenized, and chooses the hold-out and the buckets."""

from collections.abc import Iterable

from bertscale import storage
from bertscale.config.corpus import ShardConfig
from bertscale.data.build.buckets import BucketGroup, plan_buckets
from bertscale.data.build.job import ShardingJob
from bertscale.data.build.tokenized import TokenizedCorpus
from bertscale.errors import UserError

_KEYS_IN_MANIFEST = 256


def plan(job: ShardingJob, task_names: Iterable[str]) -> list[tuple[int, BucketGroup]]:
    """With all the text counted, choose the buckets, in at most `fan_out` groups."""
    return _plan(job, TokenizedCorpus.read(job, task_names))


def plan_after_dropping(job: ShardingJob, receipts: Iterable[str]) -> list[tuple[int, BucketGroup]]:
    """Plan for the documents that are left once near-duplicates are dropped."""
    corpus = TokenizedCorpus.read(job, storage.read_json(job.work_path("tasks.json")))
    corpus.spills = []
    corpus.lowest_keys = []
    for receipt in storage.read_each(storage.read_json, sorted(set(receipts))):
        corpus.add(receipt)
    return _plan(job, corpus)


def _plan(job: ShardingJob, corpus: TokenizedCorpus) -> list[tuple[int, BucketGroup]]:
    _check_text(job.config, corpus)
    tokens = corpus.totals["tokens"]
    _check_pairs(job.config, len(corpus.lowest_keys), corpus.totals["pairable"] / tokens)

    buckets = plan_buckets(corpus.lowest_keys, tokens, job.config.holdout, job.config.shard_tokens)
    storage.write_json(job.work_path("spills.json"), corpus.spills)
    summary = {
        "totals": corpus.totals,
        "characters": corpus.characters,
        "dropped": corpus.dropped,
        "dropped_examples": corpus.examples.by_reason,
        "faults": sorted(corpus.faults)[:5],
        "buckets": len(buckets),
        "lowest_keys": [f"{key:016x}" for key in corpus.lowest_keys[:_KEYS_IN_MANIFEST]],
        "not_held_out": corpus.file_keys.not_held_out(buckets, corpus.totals["read"]),
    }
    storage.write_json(job.work_path("plan.json"), summary)
    return list(enumerate(job.in_groups(buckets)))


def _check_text(config: ShardConfig, corpus: TokenizedCorpus) -> None:
    if corpus.totals["tokens"]:
        return
    if (+corpus.dropped).keys() - {"empty", "bad_record", "not_an_article", "one_sentence"}:
        reasons = ", ".join(f"{count:,} by {reason}" for reason, count in corpus.dropped.most_common() if count)
        raise UserError(f"Every document was dropped: {reasons}.")
    reason = f" The first fault: {corpus.faults[0]}." if corpus.faults else ""
    raise UserError(f"The input {', '.join(config.input)} holds no text.{reason}")


def _check_pairs(config: ShardConfig, documents: int, pairable_share: float) -> None:
    """Refuse a corpus that cannot give pairs. `documents` counts the different ones, exactly where they are few."""
    if config.pair_task != "none" and pairable_share < 0.2:
        raise UserError(
            f"{1 - pairable_share:.0%} of the text is in documents of one sentence, which have no true next sentence. "
            "Set pair_task=none, or keep a document's sentences together: in one record, or by joining lines or rows "
            "with layout=sentences, layout=file, layout=book or layout=stream."
        )
    if config.pair_task == "nsp" and documents < 2:
        raise UserError(
            "The corpus has only one document, and next-sentence prediction needs another to draw a random B from. "
            "Set pair_task=sop or pair_task=none, add documents, or set layout= to how the file parts "
            "them (lines, sentences, book or stream)."
        )
    if config.pair_task == "nsp" and config.holdout and documents < 4:
        raise UserError(
            f"The corpus has only {documents} different documents. Next-sentence prediction needs two for training "
            "and two for validation. Add documents, or set holdout=0, pair_task=sop or pair_task=none."
        )
