"""An input file of a known format, its decompressed bytes, and the faults that reading it can meet."""

import bz2
import errno
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import pyarrow as pa

from bertscale import storage
from bertscale.readers.inputs import InputFile

ByteRange = tuple[int, int]  # the first byte, and one past the last
UTF_8 = "utf-8-sig"  # with or without a byte order mark (BOM)
_BUFFER_BYTES = 1 << 20
_IMPOSSIBLE_ALLOCATION = 1 << 34  # bytes; only a damaged length asks for so many at once


class _Compression(NamedTuple):
    magic: bytes  # a pattern for the first bytes of a file
    open: Callable[[Any], Any]


@contextmanager
def _open_zstd(file: Any) -> Iterator[Any]:
    """Allow the largest window, as `zstd --long=31` does. Reddit's dumps, for one, need it."""
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    try:
        yield zstd.open(file, options={zstd.DecompressionParameter.window_log_max: 31})
    except zstd.ZstdError as error:
        raise OSError(errno.ENOMEM, str(error)) if "not enough memory" in str(error) else OSError(error) from error


# Each of these raises when the data is cut short. Beam's readers and `zstandard.open` do not.
_COMPRESSIONS = {
    "gz": _Compression(rb"\x1f\x8b", gzip.open),
    "bz2": _Compression(rb"BZh\d(1AY|\x17rE)", bz2.open),
    "xz": _Compression(rb"\xfd7zXZ\x00", lzma.open),
    "zst": _Compression(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _open_zstd),
}


class BadRecord(Exception):
    """One record cannot be used. The message completes "FILE, line N: "."""


class BadFile(Exception):
    """The rest of a file cannot be read. The message completes "FILE "."""


def oversized_record(limit: int) -> BadRecord:
    return BadRecord(f"this record is larger than max_record_mb={limit / 2**20:.4g}")


@dataclass(frozen=True)
class Source:
    """A file, and all that is needed to read it.

    A sharding job is named by a hash of these fields. Adding or renaming one makes unfinished jobs start again.
    """

    file: InputFile
    format: str
    compression: str | None = None
    encoding: str = UTF_8
    layout: str | None = None  # of plain text, or of a table whose rows are lines
    column: str | None = None  # the one that holds a corpus's text, or the path to it
    delimiter: str = ","  # with a space after it where the table has one, as in "id, text"
    header_line: int = 1
    unnamed_columns: int = 0  # how many a table with no header has
    word_column: int = 0  # of CoNLL, from 0
    namespaces: tuple[str, ...] = ()  # those that a MediaWiki dump lists
    has_entities: bool = False  # it is WikiExtractor's JSON, in which "&" is "&amp;"
    row_groups: int = 1  # of Parquet
    fault: str | None = None  # why the format is "unreadable"

    def __str__(self) -> str:
        details = [self.format]
        if self.compression:
            details.append(self.compression)
        if self.layout:
            details.append(f"layout={self.layout}")
        if self.column:
            details.append(f"text_field={self.column}")
        if self.unnamed_columns:
            details.append("no header")
        if self.encoding != UTF_8:
            details.append(self.encoding)
        return ", ".join(details)

    def place(self, number: int) -> str:
        """Name a line or a row of the file, for a message."""
        unit = {"parquet": "row", "arrow": "row", "wet": "record"}.get(self.format, "line")
        return f"{self.file.location}, {unit} {number}"


def compression_of(file: InputFile) -> str | None:
    with storage.open_file(file.location) as raw:
        magic = raw.read(8)
    for name, compression in _COMPRESSIONS.items():
        if re.match(compression.magic, magic):
            return name
    return None


@contextmanager
def open_bytes(source: Source, byte_range: ByteRange | None = None) -> Iterator[IO[bytes]]:
    """Open the decompressed content, or a range of a file that is not compressed."""
    with storage.open_file(source.file.location) as raw, reporting_damage():
        start, end = byte_range or (0, raw.size())
        stream = pa.BufferedInputStream(raw.get_stream(start, end - start), _BUFFER_BYTES)
        with _COMPRESSIONS[source.compression].open(stream) if source.compression else stream as content:
            yield content


@contextmanager
def reporting_damage() -> Iterator[None]:
    """Turn the many exceptions that decompressors and Arrow raise for a damaged file into `BadFile`."""
    try:
        yield
    except (EOFError, OSError, UnicodeError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
        if _is_fault_of_the_machine(error):
            raise
        raise BadFile(f"is cut short or damaged ({str(error).strip()})") from error


def _is_fault_of_the_machine(error: Exception) -> bool:
    """A failing disk, network or memory is not the file's fault, and must never be skipped as a bad record."""
    if isinstance(error, MemoryError):
        asked_for = re.search(r"alloc of size (\d+)", str(error))
        return not asked_for or int(asked_for[1]) < _IMPOSSIBLE_ALLOCATION
    return bool(getattr(error, "errno", None))
