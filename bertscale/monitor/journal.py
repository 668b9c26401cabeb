"""A run's two append-only JSON Lines files. W&B and the report are both made from them alone.

`metrics.jsonl` has one row for each logged step. `events.jsonl` has the rest: each start (which carries the
format_version of both files), filled-in masks, alerts and the finish.
"""

import json
import logging
import os
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from bertscale.errors import check_format_version
from bertscale.files import write_text

FORMAT_VERSION = 1
METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"

Row = dict[str, Any]

logger = logging.getLogger(__name__)


class Reader:
    """Follows a file that may still be growing."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._line_number = 0

    def new_rows(self) -> list[Row]:
        """Return the rows completed since the last call. A last line without its newline is left for later."""
        if not self._path.exists():
            return []
        rows = []
        damaged = []
        with self._path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offset += len(line)
                self._line_number += 1
                if row := _parse(line):
                    rows.append(row)
                elif line.strip():
                    damaged.append(self._line_number)
        if damaged:
            logger.warning(f"{self._path}: left out {len(damaged)} damaged line(s), the first at line {damaged[0]}.")
        return rows


class Writer:
    """Replaces a file's rows, then appends. What a full disk refuses is kept, and written when there is room."""

    def __init__(self, path: Path, rows: Iterable[Row]) -> None:
        write_text(path, "".join(map(_line, rows)))
        self._path = path
        self._file = path.open("ab", buffering=0)
        self._unwritten = bytearray()
        self._failing = False
        self._lock = threading.Lock()  # the stall watch appends from its own thread

    def append(self, row: Row) -> None:
        with self._lock:
            self._unwritten += _line(row).encode()
            self._write(sync=False)

    def sync(self) -> None:
        with self._lock:
            self._write(sync=True)

    def close(self) -> None:
        self.sync()
        self._file.close()

    def _write(self, sync: bool) -> None:
        try:
            while self._unwritten:
                written = self._file.write(self._unwritten)
                del self._unwritten[:written]
            if sync:
                os.fsync(self._file.fileno())
        except OSError as error:
            if not self._failing:
                logger.warning(f"Cannot write {self._path}: {error.strerror}. Its rows wait in memory meanwhile.")
            self._failing = True
        else:
            self._failing = False


def read_metrics(run: Path) -> list[Row]:
    return Reader(run / METRICS).new_rows()


def read_events(run: Path) -> list[Row]:
    events = Reader(run / EVENTS).new_rows()
    for start in of_kind("start", events):
        check_format_version(start.get("format_version"), FORMAT_VERSION, str(run / EVENTS))
    return events


def of_kind(kind: str, events: Iterable[Row]) -> list[Row]:
    return [event for event in events if event.get("event") == kind]


def _parse(line: bytes) -> Row | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def _line(row: Row) -> str:
    text = json.dumps(row, default=str)
    if "NaN" in text or "Infinity" in text:  # JSON has neither, so they become null, at any depth
        text = json.dumps(json.loads(text, parse_constant=lambda _: None))
    return text + "\n"
