"""The first stage, which turns files into spills of tokenized documents and, for near-duplicates, of their bands."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from bertscale import storage
from bertscale.data.build.batches import in_batches
from bertscale.data.build.buckets import SAMPLE_KEYS
from bertscale.data.build.cleaning.cleaner import Cleaner
from bertscale.data.build.cleaning.decontamination import load_task_ngrams
from bertscale.data.build.documents import count_tokens, is_pairable, longest_sentence, tokenize_documents
from bertscale.data.build.held_out import LowestKeys
from bertscale.data.build.job import ONE_KEY, ShardingJob, TokenizeTask
from bertscale.data.build.near_duplicates import band_table
from bertscale.data.build.spills import SpillWriter
from bertscale.data.build.thread_tokenizer import tokenizer_and_encoder
from bertscale.data.build.versions import check_worker_versions
from bertscale.readers.corpus import Tally, read_documents
from bertscale.text.lost_text import LostTextCounter
from bertscale.text.sentences import rules_for

_BATCH_CHARS = 2_000_000  # of text tokenized at once


def tokenize(job: ShardingJob, tasks: Iterable[TokenizeTask]) -> list[tuple[int, str]]:
    """Read, clean and tokenize the tasks' documents, and write them to spills."""
    check_worker_versions(job.versions)
    names = []
    for task in tasks:
        if not _is_tokenized(job, task):
            _tokenize_task(job, task)
        names.append(task.name)
    return [(ONE_KEY, name) for name in names]


def _is_tokenized(job: ShardingJob, task: TokenizeTask) -> bool:
    """A task that skipped bad records is not done for a job that must stop at them."""
    receipt = job.receipt_path(task.name)
    if not storage.exists(receipt):
        return False
    return job.config.on_bad_record == "skip" or not storage.read_json(receipt)["faults"]


def _tokenize_task(job: ShardingJob, task: TokenizeTask) -> None:
    config = job.config
    tokenizer, encoder = tokenizer_and_encoder(job)
    longest = longest_sentence(config.max_length, config.pair_task, tokenizer.frame)
    language = rules_for(config.language)
    tally = Tally()
    totals = Counter[str]()
    characters = LostTextCounter(encoder, tokenizer.unk_id)
    lowest_keys = np.zeros(0, np.uint64)
    file_keys = LowestKeys()
    cleaner = Cleaner(config, load_task_ngrams(job), tally.dropped)
    cleaner.check_code(job.cleaning)
    writer = SpillWriter(f"{job.scratch}/spills/{task.name}", job.spill_tokens)
    band_writer = SpillWriter(f"{job.scratch}/bands/{task.name}", job.spill_tokens)

    batches = in_batches(read_documents(task.pieces, config, tally, cleaner.needs_fields), _BATCH_CHARS)
    for documents in filter(None, map(cleaner.clean, batches)):
        file_keys.add(documents)
        table = tokenize_documents(documents, tokenizer, encoder, language, longest, characters)
        tally.dropped["empty"] += len(documents) - len(table)
        totals.update(count_tokens(table))
        if config.pair_task == "sop":
            pairable = table.filter(is_pairable(table))
            tally.dropped["one_sentence"] += len(table) - len(pairable)
            table = pairable
        lowest_keys = np.union1d(lowest_keys, table["key"].to_numpy())[:SAMPLE_KEYS]
        writer.add(table)
        if config.near_duplicates:
            bands = band_table(documents, table, config.near_duplicates)
            totals["bands"] += len(bands)
            band_writer.add(bands)

    totals.update(read=tally.read, damaged_files=tally.damaged_files)
    receipt = {
        "totals": totals,
        "characters": characters.counts,
        "dropped": tally.dropped,
        "dropped_examples": cleaner.examples.by_reason,
        "faults": tally.faults,
        "lowest": lowest_keys.tolist(),
        "lowest_by_file": file_keys.by_file,
        "spills": writer.close(),
        "band_spills": band_writer.close(),
    }
    storage.write_json(job.receipt_path(task.name), receipt)
