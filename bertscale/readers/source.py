"""An input file of a known kind, and its bytes and lines in bounded memory."""

import bz2
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import pyarrow as pa

from bertscale import storage
from bertscale.readers.inputs import InputFile

Line = tuple[int, str]  # the number of a line, from 1, and its text with the line ending
StartsRecord = Callable[[str, str], bool]  # given the line before and a line: does a record start at this line?

# Each of these raises when the data is cut short. Beam's readers and `zstandard.open` do not.
_COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gz": (rb"\x1f\x8b", gzip.open),
    "bz2": (rb"BZh\d(1AY|\x17rE)", bz2.open),
    "xz": (rb"\xfd7zXZ\x00", lzma.open),
    "zst": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", lambda file: pa.CompressedInputStream(file, "zstd")),
}
_BUFFER_BYTES = 1 << 20


class BadRecord(Exception):
    """One record cannot be used. The message completes "FILE, line N: "."""


class BadFile(Exception):
    """The rest of a file cannot be read. The message completes "FILE "."""


@dataclass(frozen=True)
class Source:
    file: InputFile
    format: str
    compression: str | None = None
    encoding: str = "utf-8-sig"
    layout: str | None = None  # of plain text
    column: str | None = None  # of a table or of JSON objects
    delimiter: str = ","
    header_line: int = 1
    row_groups: int = 1  # of Parquet
    fault: str | None = None  # why the format is "unreadable"

    def __str__(self) -> str:
        details = [self.format, self.compression, self.layout and f"layout={self.layout}"]
        details += [
            self.column and f"text_field={self.column}",
            None if self.encoding == "utf-8-sig" else self.encoding,
        ]
        return ", ".join(detail for detail in details if detail)


def compression_of(file: InputFile) -> str | None:
    with storage.open_file(file.location) as raw:
        magic = raw.read(8)
    return next((name for name, (pattern, _) in _COMPRESSIONS.items() if re.match(pattern, magic)), None)


@contextmanager
def open_bytes(source: Source, span: tuple[int, int] | None = None) -> Iterator[IO[bytes]]:
    """The decompressed content, or the bytes from `span[0]` to `span[1]` of a file that is not compressed."""
    with storage.open_file(source.file.location) as raw, faults_of(source):
        start, end = span or (0, raw.size())
        stream = pa.BufferedInputStream(raw.get_stream(start, end - start), _BUFFER_BYTES)
        yield _COMPRESSIONS[source.compression][1](stream) if source.compression else stream


@contextmanager
def faults_of(source: Source) -> Iterator[None]:
    """Tell damage from the many exceptions that decoders raise for it."""
    try:
        yield
    except UnicodeError as error:
        raise BadFile(f"is not {source.encoding} text. If it is text at all, set encoding=") from error
    except (EOFError, OSError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        # A failing disk, network or memory is not the file's fault, and must never be skipped as a bad record.
        if (
            getattr(error, "errno", None)
            or isinstance(error, MemoryError)
            or re.search("AWS Error|google::", str(error))
        ):
            raise
        raise BadFile(f"is cut short or damaged ({str(error).strip()})") from error


@contextmanager
def open_text(source: Source, span: tuple[int, int] | None = None) -> Iterator[IO[str]]:
    """Bytes that do not decode become lone surrogates, which mark their record, and only that one, as bad."""
    with open_bytes(source, span) as stream:
        text = io.TextIOWrapper(stream, source.encoding, errors="surrogateescape")
        text._CHUNK_SIZE = 1 << 16  # type: ignore[attr-defined]
        yield text


def read_lines(source: Source, limit: int, span: tuple[int, int] | None = None) -> Iterator[Line]:
    """Of a line that is longer than `limit`, only enough is kept to show that it is."""
    with open_text(source, span) as text:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            yield number, line
            while line and not line.endswith("\n"):
                line = text.readline(_BUFFER_BYTES)


def group_lines(lines: Iterable[Line], starts_record: StartsRecord, limit: int) -> Iterator[Line]:
    """Join lines into records. One that outgrows `limit` is given at once, and the rest of it passed over."""
    first, held, size, previous = 1, list[str](), 0, "\n"
    for number, line in lines:
        if starts_record(previous, line):
            if held:
                yield first, "".join(held)
            first, held, size = number, [], 0
        previous = line
        if size <= limit:
            held.append(line)
            size += len(line)
            if size > limit:
                yield first, "".join(held)
                held = []
    if held:
        yield first, "".join(held)


def align(source: Source, start: int, end: int, starts_record: StartsRecord) -> tuple[int, int]:
    """Move both ends of a range of bytes forward to where records start, so that adjoining ranges still adjoin."""

    def boundary(offset: int, give_up: int) -> int | None:
        if offset in (0, source.file.size):
            return offset
        with open_bytes(source, (offset - 1, source.file.size)) as stream:
            reader = io.BufferedReader(stream)  # type: ignore[type-var]
            position, previous, at_line_start = offset - 1, None, False
            while data := reader.readline(_BUFFER_BYTES):
                if at_line_start:
                    line = data.decode(errors="replace").replace("\r\n", "\n")
                    if previous is not None and starts_record(previous, line):
                        return position
                    previous = line
                if position >= give_up:
                    return None
                position, at_line_start = position + len(data), data.endswith(b"\n")
        return source.file.size

    first = boundary(start, give_up=end) if start < end else None
    return (start, start) if first is None else (first, boundary(end, source.file.size) or source.file.size)


def lines_before(source: Source, offset: int) -> int:
    with open_bytes(source, (0, offset)) as stream:
        return sum(block.count(b"\n") for block in iter(lambda: stream.read(_BUFFER_BYTES), b""))
