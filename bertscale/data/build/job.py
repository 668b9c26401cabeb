"""A sharding job: its tasks, its claim on the output folder, and where it keeps work in progress.

A task's receipt is named by a hash of all that the task's result depends on. So a second run of the command finds what
the first one finished, and can never mistake work on other input or settings for its own.
"""

import fcntl
import hashlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bertscale import __version__, storage
from bertscale.config.corpus import ShardConfig
from bertscale.data.manifest import JOB, MANIFEST, SPLITS
from bertscale.errors import UserError, check_format_version
from bertscale.files import PARTIAL
from bertscale.text.corpus import Piece, split, text_bytes
from bertscale.text.inputs import InputFile
from bertscale.text.source import Source

log = logging.getLogger(__name__)

FAN_OUT = 1000  # the most readers of one scratch file
_MIN_TASK_BYTES, _MAX_TASK_BYTES = 1 << 21, 1 << 28
_MIN_SPILL_TOKENS, _MAX_SPILL_TOKENS = 1 << 22, 1 << 25


@dataclass(frozen=True)
class ShardingJob:
    """All that a worker needs to know."""

    config: ShardConfig
    output: str
    scratch: str
    tokenizer_fingerprint: str
    name: str  # a hash of the input and the settings
    spill_tokens: int
    fan_out: int

    def receipt(self, task: str) -> str:
        return f"{self.scratch}/tokenized/{task}.json"

    def work(self, path: str) -> str:
        """A file of the stages after tokenizing, which depend on the whole input."""
        return f"{self.scratch}/{self.name}/{path}"


@dataclass(frozen=True)
class TokenizeTask:
    name: str
    pieces: tuple[Piece, ...]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=asdict).encode()).hexdigest()[:20]


def scratch_folder(config: ShardConfig) -> str:
    """Always a folder of this job's own, since it is deleted at the end."""
    output = storage.absolute(config.output)
    return f"{storage.absolute(config.scratch)}/bertscale-{digest(output)}" if config.scratch else f"{output}/scratch"


def plan_job(
    config: ShardConfig, sources: Sequence[Source], fingerprint: str
) -> tuple[ShardingJob, list[TokenizeTask]]:
    # Sizes are powers of two and ignore the number of workers, so that a second run mostly has the same tasks.
    total = 1 << sum(map(text_bytes, sources)).bit_length()
    task_bytes = min(max(total // 128, _MIN_TASK_BYTES), _MAX_TASK_BYTES)
    spill_tokens = min(max(task_bytes // 4, _MIN_SPILL_TOKENS), _MAX_SPILL_TOKENS)
    batches: list[list[Piece]] = []
    size = task_bytes
    for piece in (piece for source in sources for piece in split(source, task_bytes, total // 8)):
        piece_bytes = text_bytes(piece.source) // piece.parts
        if size + piece_bytes > task_bytes or not batches:
            batches.append([])
            size = 0
        batches[-1].append(piece)
        size += piece_bytes
    depends_on = [__version__, fingerprint, spill_tokens]
    depends_on += [config.language, config.max_length, config.pair_task == "sop", config.max_record_mb]
    tasks = [TokenizeTask(digest([depends_on, batch]), tuple(batch)) for batch in batches]
    name = digest([[task.name for task in tasks], config.recipe(), FAN_OUT])
    return ShardingJob(
        config, storage.absolute(config.output), scratch_folder(config), fingerprint, name, spill_tokens, FAN_OUT
    ), tasks


@contextmanager
def claim(job: ShardingJob, files: Sequence[InputFile]) -> Iterator[bool]:
    """Take the output folder for this job, or refuse it. Yields whether the job has already been finished."""
    config, output = job.config, job.output
    if storage.stat(output).is_file:
        raise UserError(f"output={config.output} is a file. Name a new or empty folder.")
    reading = {name: value for name, value in config.reading().items() if name != "on_bad_record"}
    settings = {"tokenizer": job.tokenizer_fingerprint, **config.recipe(), **reading}
    record = {"format_version": 1, "name": job.name, "settings": settings, "input": [asdict(file) for file in files]}
    with _locked(output):
        if not storage.exists(f"{output}/{JOB}"):
            if held := [name for name in storage.list_files(output) if not name.endswith(PARTIAL)]:
                raise UserError(
                    f"output={config.output} already holds other files ({held[0]}). Name a new or empty folder."
                )
        else:
            earlier = storage.read_json(f"{output}/{JOB}")
            version = earlier.get("format_version") if isinstance(earlier, dict) else None
            check_format_version(version, 1, f"{output}/{JOB}")
            changes = _changes(earlier, record)
            if storage.exists(f"{output}/{MANIFEST}"):
                if changes:
                    raise UserError(f"{config.output} holds finished shards, and {changes}. Name another output=.")
                yield True
                return
            if earlier["name"] != job.name:
                changes = changes or "bertscale has changed"
                log.warning(f"Since the unfinished job in {config.output}, {changes}. What depends on that is redone.")
                for folder in (f"{job.scratch}/{earlier['name']}", *(f"{output}/{name}" for name in SPLITS)):
                    storage.delete(folder)
        storage.write_json(f"{output}/{JOB}", record)
        yield False


def _changes(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    old, new = earlier["settings"], now["settings"]
    changes = [f"{name} has changed from {old.get(name)} to {new[name]}" for name in new if old.get(name) != new[name]]
    old, new = ({file["location"]: file for file in record["input"]} for record in (earlier, now))
    if moved := sorted(name for name in old | new if old.get(name) != new.get(name)):
        how = "is new" if moved[0] not in old else "is gone" if moved[0] not in new else "has changed"
        changes.append(f"the input {moved[0]} {how}" + f" (and {len(moved) - 1:,} more differ)" * (len(moved) > 1))
    return ", and ".join(changes)


@contextmanager
def _locked(output: str) -> Iterator[None]:
    """Keep a second job out of a local folder. The lock ends with the process, however that ends."""
    if storage.is_remote(output):
        yield
        return
    Path(output).mkdir(parents=True, exist_ok=True)
    folder = os.open(output, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError as error:
                raise UserError(f"Another `bertscale shard` is writing to {output} now.") from error
        yield
    finally:
        os.close(folder)


def clean_up(job: ShardingJob) -> None:
    """Remove the scratch folder, and the temporary files of workers that were killed."""
    storage.delete(job.scratch)
    for name in storage.list_files(job.output):
        if name.endswith(PARTIAL):
            storage.delete(f"{job.output}/{name}")
