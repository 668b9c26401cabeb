"""A run's offline W&B logs. Each start adds one, and `wandb sync` joins them in the order in which they began."""

import json
import os
import shlex
import shutil
import struct
import subprocess
from pathlib import Path

from wandb.util import get_core_path

from bertscale import files
from bertscale.monitor.journal import Row
from bertscale.monitor.panels import STEP

# A log has LevelDB's format, behind a header of its own: blocks of chunks, of which one or more make a record.
_FILE_HEADER_BYTES = 7
_BLOCK_BYTES = 32768
_CHUNK_HEADER = struct.Struct("<IHB")  # checksum, length, type
_ENDS_A_RECORD = (1, 4)  # the types of a whole record, and of the last part of one


def offline_logs(folder: Path, run_id: str) -> list[Path]:
    """Return the logs of one W&B run, oldest first. A copied run folder also has those of its original."""
    return sorted(path for path in folder.glob("offline-run-*/*.wandb") if path.name == f"run-{run_id}.wandb")


def mend(log: Path) -> None:
    """Cut off the half record that a dead node has left, at which `wandb sync` would give up on all later logs."""
    end = _end_of_last_record(log)
    if end == 0:
        log.unlink()
    elif end < log.stat().st_size:
        with files.atomic(log) as partial:  # a copy, since the service of a killed process may still be writing
            shutil.copyfile(log, partial)
            os.truncate(partial, end)


def _end_of_last_record(log: Path) -> int:
    with log.open("rb") as file:
        for block_start in reversed(range(0, log.stat().st_size, _BLOCK_BYTES)):
            file.seek(block_start)
            block = file.read(_BLOCK_BYTES)
            position = 0 if block_start else _FILE_HEADER_BYTES
            end = None
            while position + _CHUNK_HEADER.size <= len(block):
                _, length, kind = _CHUNK_HEADER.unpack_from(block, position)
                position += _CHUNK_HEADER.size + length
                if kind in _ENDS_A_RECORD and position <= len(block):
                    end = position
            if end:
                return block_start + end
    return 0


def last_row(logs: list[Path], project: str, entity: str | None) -> Row:
    """Return the step and the `_timestamp` of the last row that these logs will upload to a project, if there is one.

    W&B's own reader is asked, since a process that is killed loses the end of its log.
    """
    for log in reversed(logs):
        options = ["--no-observability", "--keys", f"{STEP},_timestamp", "--last", "1"]
        answer = subprocess.run([get_core_path(), "leet", "history", *options, log], capture_output=True)
        if answer.returncode != 0:
            continue
        history = json.loads(answer.stdout)
        source = history["source"]
        if history["rows"] and source["project"] == project and entity in (None, source["entity"]):
            return history["rows"][-1]
    return {}


def sync_command(log: Path, has_earlier_logs: bool) -> str:
    if not has_earlier_logs:
        return f"wandb sync {shlex.quote(str(log.parent))}"
    return f"wandb sync {shlex.quote(str(log.parents[1]))}/offline-run-*/{shlex.quote(log.name)}"
