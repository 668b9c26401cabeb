"""The stages of sharding, as plain functions that know nothing of what runs them.

Text moves between them in scratch files; they return only small keyed references. Each can run twice, and returns at
once when it finds its own receipt.
"""

import functools
import math
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from bertscale import storage
from bertscale.config.corpus import ShardConfig
from bertscale.data.build.buckets import SAMPLE_KEYS, KeyRange, plan_buckets
from bertscale.data.build.documents import longest_sentence, tokenize_documents
from bertscale.data.build.job import ShardingJob, TokenizeTask
from bertscale.data.build.pairs import Bucket, assemble, make_pairs
from bertscale.data.build.spills import BY_KEY, count, read_range, write_spills
from bertscale.data.examples import Examples
from bertscale.data.manifest import SPLITS, Manifest, ShardFile, fetch_tokenizer, write_manifest
from bertscale.data.masking import mask
from bertscale.data.shards import write_shard
from bertscale.errors import UserError
from bertscale.text.corpus import Document, Tally, read_documents
from bertscale.text.encoding import CorpusEncoder
from bertscale.text.tokenizer import Tokenizer

_BATCH_CHARS = 2_000_000  # of text tokenized at once
_PAIRING_TOKENS = 12_000_000  # of passes paired at once
_MASKING_TOKENS = 250_000  # of examples masked at once, which keeps the arrays in the processor's cache

Group = tuple[KeyRange, ...]
Located = tuple[KeyRange, str]  # a bucket, and the file that lists the spills which hold its documents


def tokenize(job: ShardingJob, tasks: Iterable[TokenizeTask]) -> list[tuple[int, str]]:
    """Files to spills."""
    names = []
    for task in tasks:
        if not is_tokenized(job, task):
            _tokenize(job, task)
        names.append(task.name)
    return [(0, name) for name in names]


def is_tokenized(job: ShardingJob, task: TokenizeTask) -> bool:
    if not storage.exists(job.receipt(task.name)):
        return False
    return job.config.on_bad_record == "skip" or not storage.read_json(job.receipt(task.name))["faults"]


def _tokenize(job: ShardingJob, task: TokenizeTask) -> None:
    tokenizer, encoder = _tools(f"{job.output}/tokenizer", job.tokenizer_fingerprint, threading.get_ident())
    tally, totals, lowest = Tally(), Counter[str](), np.zeros(0, np.uint64)
    config = job.config
    longest = longest_sentence(config.max_length, config.pair_task)

    def tables() -> Iterator[pa.Table]:
        nonlocal lowest
        for documents in _batches(read_documents(task.pieces, config, tally)):
            table = tokenize_documents(documents, tokenizer, encoder, config.language, longest)
            tally.dropped["empty"] += len(documents) - len(table)
            has_next = table["sentences"].combine_chunks().value_lengths().to_numpy() > 1
            totals.update(tokens=count(table, "tokens"), pairable=int(table["tokens"].to_numpy()[has_next].sum()))
            if config.pair_task == "sop":
                tally.dropped["one_sentence"] += int(np.count_nonzero(~has_next))
                table = table.filter(has_next)
            lowest = np.union1d(lowest, table["key"].to_numpy())[:SAMPLE_KEYS]
            yield table

    spills = write_spills(tables(), f"{job.scratch}/spills/{task.name}", job.spill_tokens)
    totals.update(read=tally.read, damaged_files=tally.damaged_files)
    receipt = {"totals": totals, "dropped": tally.dropped, "faults": tally.faults, "lowest": lowest.tolist()}
    storage.write_json(job.receipt(task.name), receipt | {"spills": spills})


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        if (size := size + len(document.text) + 100) >= _BATCH_CHARS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


@functools.lru_cache(maxsize=16)
def _tools(folder: str, fingerprint: str, thread: int) -> tuple[Tokenizer, CorpusEncoder]:
    """Kept from task to task for the words that the encoder has learnt; one for each thread."""
    if not storage.exists(folder):
        raise UserError(f"A worker cannot see {folder}. Put output= and scratch= on storage that all workers share.")
    tokenizer = fetch_tokenizer(folder, fingerprint)
    return tokenizer, CorpusEncoder(tokenizer)


def plan(job: ShardingJob, task_names: Iterable[str]) -> list[tuple[int, Group]]:
    """With all the text counted, choose the buckets, in at most `fan_out` groups."""
    totals, dropped, lowest = Counter[str](), Counter[str](), np.zeros(0, np.uint64)
    spills, faults = [], []
    for receipt in storage.read_each(storage.read_json, [job.receipt(name) for name in sorted(set(task_names))]):
        totals.update(receipt["totals"])
        dropped.update(receipt["dropped"])
        lowest = np.union1d(lowest, np.array(receipt["lowest"], np.uint64))[:SAMPLE_KEYS]
        spills += receipt["spills"]
        faults += receipt["faults"]
    if not totals["tokens"]:
        reason = f" The first fault: {faults[0]}." if faults else ""
        raise UserError(f"The input {', '.join(job.config.input)} holds no text.{reason}")
    _check_pairs(job.config, len(lowest), totals["pairable"] / totals["tokens"])
    buckets = plan_buckets(lowest.tolist(), totals["tokens"], job.config.holdout, job.config.shard_tokens)
    storage.write_json(job.work("spills.json"), spills)
    summary = {"totals": totals, "dropped": dropped, "faults": sorted(faults)[:5], "buckets": len(buckets)}
    storage.write_json(job.work("plan.json"), summary)
    size = math.ceil(len(buckets) / job.fan_out)
    return list(enumerate(tuple(buckets[start : start + size]) for start in range(0, len(buckets), size)))


def _check_pairs(config: ShardConfig, documents: int, pairable_share: float) -> None:
    """`documents` counts the different ones, exactly where they are few."""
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


def regroup(job: ShardingJob, groups: Iterable[Group]) -> list[tuple[int, Located]]:
    """Gather the documents of several buckets into spills of their own, so that few tasks read each first spill."""
    (group,) = set(groups)  # a runner that retries may deliver it twice
    listing = job.work("spills.json")
    if len(group) > 1:
        prefix = job.work(f"groups/{group[0].low}")
        if not storage.exists(f"{prefix}.json"):
            tables = read_range(storage.read_json(listing), group[0].low, group[-1].high)
            storage.write_json(f"{prefix}.json", write_spills(tables, prefix, job.spill_tokens))
        listing = f"{prefix}.json"
    return [(2 * bucket.index + (bucket.split == "train"), (bucket, listing)) for bucket in group]


def write_bucket(job: ShardingJob, located: Iterable[Located]) -> list[tuple[int, str]]:
    """Pair, mask and shuffle one bucket, into a shard for each pass."""
    ((keys, listing),) = set(located)
    receipt = job.work(f"written/{keys.split}-{keys.index:05d}.json")
    if storage.exists(receipt) and _all_there(job, storage.read_json(receipt)["files"]):
        return [(0, receipt)]
    config = job.config
    tokenizer, _ = _tools(f"{job.output}/tokenizer", job.tokenizer_fingerprint, threading.get_ident())
    bucket, totals = _load_bucket(job, keys, listing, tokenizer)
    passes = range(config.dupe_factor if keys.split == "train" else 1)
    at_once, rows = max(1, _PAIRING_TOKENS // len(bucket.ids)), max(64, _MASKING_TOKENS // config.max_length)
    unit, files = "word" if config.whole_word else "token", []
    for some_passes in (passes[start : start + at_once] for start in range(0, len(passes), at_once)):
        all_pairs = make_pairs(bucket, some_passes, config.max_length, config.short_rate, config.seed, config.pair_task)
        totals["random_next"] = totals.get("random_next", 0) + int(all_pairs["label"].sum())
        for number in some_passes:
            pairs = all_pairs.compress(all_pairs["pass"] == number)
            chunks = (pairs[start : start + rows] for start in range(0, len(pairs), rows))
            examples = Examples.concatenate(
                [mask(assemble(bucket, c), c["seed"], tokenizer, config.mask_rate, unit) for c in chunks]
            )
            path = f"{keys.split}/{number:03d}-{keys.index:05d}.arrow"
            files.append(asdict(write_shard(job.output, path, examples, tokenizer.size)))
    storage.write_json(receipt, {"totals": totals, "files": files})
    return [(0, receipt)]


def _all_there(job: ShardingJob, files: list[dict[str, Any]]) -> bool:
    return all(storage.stat(f"{job.output}/{file['path']}").size == file["bytes"] for file in files)


def _load_bucket(job: ShardingJob, keys: KeyRange, listing: str, tokenizer: Tokenizer) -> tuple[Bucket, dict[str, int]]:
    tables, seen, found = [], set(), 0
    for table in read_range(storage.read_json(listing), keys.low, keys.high):
        is_new = []
        for key in zip(table["key"].to_numpy().tolist(), table["key_tail"].to_numpy().tolist(), strict=True):
            is_new.append(key not in seen)
            seen.add(key)
        found += len(table)
        # Copies are dropped as they come, so a page that a crawl met a million times takes no more memory than another.
        tables.append(table.filter(is_new) if job.config.dedupe and not all(is_new) else table)
    if len(seen) < (2 if job.config.pair_task == "nsp" else 1):
        raise UserError("By rare chance a bucket got too few documents. Raise shard_tokens= and run again.")
    table = pa.concat_tables(tables).sort_by(BY_KEY)
    del tables, seen
    bucket = Bucket.from_table(table, tokenizer)
    ids = bucket.ids[:-2]
    return bucket, {
        keys.split: len(table),
        "duplicate": found - len(table),
        "sentences": len(bucket.bounds) - 1,
        "words": count(table, "words"),
        "tokens": len(ids),
        "unknown_tokens": int(np.count_nonzero(ids == tokenizer.unk_id)),
        "word_starts": int(np.count_nonzero(tokenizer.word_starts(ids))),
    }


def finish(job: ShardingJob, receipts: Iterable[str]) -> list[None]:
    """Write the manifest, once every document that was read is accounted for."""
    planned, totals, files = storage.read_json(job.work("plan.json")), Counter[str](), list[ShardFile]()
    receipts = sorted(set(receipts))
    for receipt in storage.read_each(storage.read_json, receipts):
        totals.update(receipt["totals"])
        files += map(ShardFile.from_json, receipt["files"])
    dropped = +Counter({**planned["dropped"], "duplicate": totals["duplicate"]})
    read, used = planned["totals"]["read"], totals["train"] + totals["validation"]
    if read != used + dropped.total() or len(receipts) != planned["buckets"]:
        raise UserError(f"{read:,} documents were read, but {used + dropped.total():,} arrived. Run the command again.")
    counts = {
        "documents": {"read": read, "used": used, **{split: totals[split] for split in SPLITS}},
        "dropped": dict(sorted(dropped.items())),
        "damaged_files": planned["totals"]["damaged_files"],
        "faults": planned["faults"],
        **{
            name: totals[name]
            for name in ("sentences", "words", "tokens", "unknown_tokens", "word_starts", "random_next")
        },
    }
    files.sort(key=lambda file: file.path)
    train, validation = ([file for file in files if file.path.startswith(split)] for split in SPLITS)
    write_manifest(job.output, Manifest(job.config.recipe(), counts, job.tokenizer_fingerprint, train, validation))
    return []
