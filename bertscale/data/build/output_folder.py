"""Claiming the output folder for a sharding job, and cleaning it up afterwards."""

import fcntl
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from bertscale import storage
from bertscale.data.build.job import ShardingJob
from bertscale.data.manifest import JOB, MANIFEST, SPLITS
from bertscale.errors import UserError, check_format_version
from bertscale.files import PARTIAL
from bertscale.text.inputs import InputFile

log = logging.getLogger(__name__)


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
