"""Standard output and error that cannot end a run: not by a closed pipe, a lost terminal or a log on a full disk."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO, cast


class _Lossy:
    """It stands in for a stream, and drops what that cannot take."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        with suppress(OSError):
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with suppress(OSError):
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def lossy(stream: TextIO | None) -> TextIO:
    """Wrap a standard stream, which is None if the process was started with it closed."""
    if not isinstance(stream, _Lossy):
        stream = cast(TextIO, _Lossy(stream or Path(os.devnull).open("w")))  # noqa: SIM115
    return stream


@contextmanager
def lossy_output() -> Iterator[None]:
    with redirect_stdout(lossy(sys.stdout)), redirect_stderr(lossy(sys.stderr)):
        yield
