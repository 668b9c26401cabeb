"""The stages of sharding, as plain functions that know nothing of what runs them.

They run in this order: tokenize, plan, regroup, write_bucket, finish. Text moves between them in scratch files. A stage
returns only small (key, reference) pairs, and the next is called once for each key, with that key's references. Any
call may be repeated: one that finds its own receipt, a JSON file of its counts, does not do the work again.
"""

import functools
import math
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict

import numpy as np
import pyarrow as pa

from bertscale import storage
from bertscale.config.corpus import ShardConfig
from bertscale.data.build.buckets import SAMPLE_KEYS, KeyRange, plan_buckets
from bertscale.data.build.documents import longest_sentence, tokenize_documents
from bertscale.data.build.held_out import LowestKeys
from bertscale.data.build.job import ShardingJob, TokenizeTask
from bertscale.data.build.pairs import Bucket, assemble, make_pairs
from bertscale.data.build.spills import BY_KEY, column_sum, read_range, write_spills
from bertscale.data.build.versions import check_worker_versions
from bertscale.data.examples import Examples
from bertscale.data.manifest import Manifest, ShardFile, fetch_tokenizer, write_manifest
from bertscale.data.masking import mask
from bertscale.data.shards import write_shard
from bertscale.errors import UserError
from bertscale.readers.corpus import Document, Tally, read_documents
from bertscale.text.encoding import CorpusEncoder
from bertscale.text.tokenizer import Tokenizer

_BATCH_CHARS = 2_000_000  # of text tokenized at once
_PAIRING_TOKENS = 12_000_000  # of passes paired at once
_MASKING_TOKENS = 250_000  # of examples masked at once, which keeps the arrays in the processor's cache

_ONE_KEY = 0  # references under this key all go to one call of the next stage

BucketGroup = tuple[KeyRange, ...]
BucketInput = tuple[KeyRange, str]  # a bucket, and the file that lists the spills which hold its documents


def tokenize(job: ShardingJob, tasks: Iterable[TokenizeTask]) -> list[tuple[int, str]]:
    """Read and tokenize the tasks' documents, and write them to spills."""
    check_worker_versions(job.versions)
    names = []
    for task in tasks:
        if not _is_tokenized(job, task):
            _tokenize_task(job, task)
        names.append(task.name)
    return [(_ONE_KEY, name) for name in names]


def _is_tokenized(job: ShardingJob, task: TokenizeTask) -> bool:
    """A task that skipped bad records is not done for a job that must stop at them."""
    receipt = job.receipt_path(task.name)
    if not storage.exists(receipt):
        return False
    return job.config.on_bad_record == "skip" or not storage.read_json(receipt)["faults"]


def _tokenize_task(job: ShardingJob, task: TokenizeTask) -> None:
    config = job.config
    tokenizer, encoder = _tokenizer_and_encoder(job)
    longest = longest_sentence(config.max_length, config.pair_task)
    tally = Tally()
    totals = Counter[str]()
    lowest_keys = np.zeros(0, np.uint64)
    file_keys = LowestKeys()

    def read() -> Iterator[Document]:
        for piece in task.pieces:
            yield from file_keys.watch(piece.source.file.location, read_documents([piece], config, tally))

    def tables() -> Iterator[pa.Table]:
        nonlocal lowest_keys
        for documents in _batches(read()):
            table = tokenize_documents(documents, tokenizer, encoder, config.language, longest)
            tally.dropped["empty"] += len(documents) - len(table)
            is_pairable = table["sentences"].combine_chunks().value_lengths().to_numpy() > 1
            totals["tokens"] += column_sum(table, "tokens")
            totals["pairable"] += int(table["tokens"].to_numpy()[is_pairable].sum())
            if config.pair_task == "sop":
                tally.dropped["one_sentence"] += int(np.count_nonzero(~is_pairable))
                table = table.filter(is_pairable)
            lowest_keys = np.union1d(lowest_keys, table["key"].to_numpy())[:SAMPLE_KEYS]
            yield table

    spills = write_spills(tables(), f"{job.scratch}/spills/{task.name}", job.spill_tokens)
    totals.update(read=tally.read, damaged_files=tally.damaged_files)
    receipt = {
        "totals": totals,
        "dropped": tally.dropped,
        "faults": tally.faults,
        "lowest": lowest_keys.tolist(),
        "lowest_by_file": file_keys.by_file,
        "spills": spills,
    }
    storage.write_json(job.receipt_path(task.name), receipt)


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    batch = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document.text) + 100  # a very short document still takes memory
        if size >= _BATCH_CHARS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _tokenizer_and_encoder(job: ShardingJob) -> tuple[Tokenizer, CorpusEncoder]:
    """Each thread keeps its own from task to task, for the words that the encoder has cached."""
    return _load_for_thread(f"{job.output}/tokenizer", job.tokenizer_fingerprint, threading.get_ident())


@functools.lru_cache(maxsize=16)
def _load_for_thread(folder: str, fingerprint: str, thread: int) -> tuple[Tokenizer, CorpusEncoder]:
    if not storage.exists(folder):
        raise UserError(f"A worker cannot see {folder}. Put output= and scratch= on storage that all workers share.")
    tokenizer = fetch_tokenizer(folder, fingerprint)
    return tokenizer, CorpusEncoder(tokenizer)


def plan(job: ShardingJob, task_names: Iterable[str]) -> list[tuple[int, BucketGroup]]:
    """With all the text counted, choose the buckets, in at most `fan_out` groups."""
    totals = Counter[str]()
    dropped = Counter[str]()
    lowest_keys = np.zeros(0, np.uint64)
    file_keys = LowestKeys()
    spills = []
    faults = []
    receipts = [job.receipt_path(name) for name in sorted(set(task_names))]
    for receipt in storage.read_each(storage.read_json, receipts):
        totals.update(receipt["totals"])
        dropped.update(receipt["dropped"])
        lowest_keys = np.union1d(lowest_keys, np.array(receipt["lowest"], np.uint64))[:SAMPLE_KEYS]
        file_keys.update(receipt.get("lowest_by_file", {}))  # a job that an earlier release began has none
        spills += receipt["spills"]
        faults += receipt["faults"]
    if not totals["tokens"]:
        reason = f" The first fault: {faults[0]}." if faults else ""
        raise UserError(f"The input {', '.join(job.config.input)} holds no text.{reason}")
    _check_pairs(job.config, len(lowest_keys), totals["pairable"] / totals["tokens"])

    buckets = plan_buckets(lowest_keys.tolist(), totals["tokens"], job.config.holdout, job.config.shard_tokens)
    storage.write_json(job.work_path("spills.json"), spills)
    summary = {"totals": totals, "dropped": dropped, "faults": sorted(faults)[:5], "buckets": len(buckets)}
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


def regroup(job: ShardingJob, groups: Iterable[BucketGroup]) -> list[tuple[int, BucketInput]]:
    """Gather the documents of several buckets into spills of their own, so that few tasks read each first spill."""
    (group,) = set(groups)  # a runner that retries may deliver it twice
    listing = job.work_path("spills.json")
    if len(group) > 1:
        prefix = job.work_path(f"groups/{group[0].low}")
        if not storage.exists(f"{prefix}.json"):
            tables = read_range(storage.read_json(listing), group[0].low, group[-1].high)
            spills = write_spills(tables, prefix, job.spill_tokens)
            storage.write_json(f"{prefix}.json", spills)
        listing = f"{prefix}.json"
    return [(_bucket_number(bucket), (bucket, listing)) for bucket in group]


def _bucket_number(keys: KeyRange) -> int:
    """Give a bucket a number that no other has, in either split."""
    return 2 * keys.index + (1 if keys.split == "train" else 0)


def write_bucket(job: ShardingJob, inputs: Iterable[BucketInput]) -> list[tuple[int, str]]:
    """Pair, mask and shuffle one bucket, into a shard for each pass."""
    check_worker_versions(job.versions)
    (bucket_input,) = set(inputs)  # a runner that retries may deliver it twice
    keys, listing = bucket_input
    receipt = job.work_path(f"written/{keys.split}-{keys.index:05d}.json")
    if _is_written(job, receipt):
        return [(_ONE_KEY, receipt)]

    config = job.config
    tokenizer, _ = _tokenizer_and_encoder(job)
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
    return [(_ONE_KEY, receipt)]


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
    if len(seen) < (2 if job.config.pair_task == "nsp" else 1):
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


def finish(job: ShardingJob, receipts: Iterable[str]) -> list[None]:
    """Write the manifest, once every document that was read is accounted for."""
    planned = storage.read_json(job.work_path("plan.json"))
    receipts = sorted(set(receipts))
    totals = Counter[str]()
    files: list[ShardFile] = []
    for receipt in storage.read_each(storage.read_json, receipts):
        totals.update(receipt["totals"])
        files += map(ShardFile.from_json, receipt["files"])

    dropped = {**planned["dropped"], "duplicate": totals["duplicate"]}
    read = planned["totals"]["read"]
    used = totals["train"] + totals["validation"]
    arrived = used + sum(dropped.values())
    if read != arrived or len(receipts) != planned["buckets"]:
        raise UserError(f"{read:,} documents were read, but {arrived:,} arrived. Run the command again.")

    text_counts = ("sentences", "words", "tokens", "unknown_tokens", "word_starts", "random_next")
    counts = {
        "documents": {"read": read, "used": used, "train": totals["train"], "validation": totals["validation"]},
        "dropped": {reason: count for reason, count in sorted(dropped.items()) if count},
        "damaged_files": planned["totals"]["damaged_files"],
        "faults": planned["faults"],
        **{name: totals[name] for name in text_counts},
    }
    files.sort(key=lambda file: file.path)
    train = [file for file in files if file.path.startswith("train/")]
    validation = [file for file in files if file.path.startswith("validation/")]
    manifest = Manifest(job.config.recipe(), counts, job.tokenizer_fingerprint, train, validation, job.versions)
    write_manifest(job.output, manifest)
    return []
