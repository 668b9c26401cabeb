"""The lines of a text file in bounded memory, and where a worker that starts in mid-file finds its first record."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import IO

from bertscale.readers.decoding import decode, undecodable_file
from bertscale.readers.source import BadFile, ByteRange, Source, open_bytes

Line = tuple[int, str]  # the number of a line, from 1, and its text with the line ending
StartsRecord = Callable[[str, str], bool]  # given the line before and a line: does a record start at this line?

BOM = "\ufeff"  # files that were joined have one in the middle, where no codec removes it
_BLOCK_SIZE = 1 << 20


@contextmanager
def open_text(source: Source, byte_range: ByteRange | None = None) -> Iterator[IO[str]]:
    with open_bytes(source, byte_range) as stream:
        try:
            yield decode(stream, source.encoding)
        except UnicodeError as error:
            raise undecodable_file(source.encoding) from error


def read_lines(source: Source, limit: int, byte_range: ByteRange | None = None) -> Iterator[Line]:
    """Yield each line. Of one that is longer than `limit`, only enough is kept to show that it is."""
    with open_text(source, byte_range) as text:
        for number, line in enumerate(iter(lambda: text.readline(limit + 1), ""), 1):
            yield number, line
            while line and not line.endswith("\n"):
                line = text.readline(_BLOCK_SIZE)


def read_whole_lines(source: Source, limit: int) -> Iterator[Line]:
    """Yield each line, and refuse the file at one that is longer than `limit`."""
    for number, line in read_lines(source, limit):
        if len(line) > limit:
            raise BadFile(f"has more than {limit:,} characters in line {number}")
        yield number, line.lstrip(BOM)


def group_lines(lines: Iterable[Line], starts_record: StartsRecord, limit: int) -> Iterator[Line]:
    """Join lines into records. One that outgrows `limit` is yielded at once, and the rest of it is passed over."""
    held: list[str] = []
    first_number = 1
    size = 0
    previous = "\n"
    for number, line in lines:
        if starts_record(previous, line):
            if held:
                yield first_number, "".join(held)
            held = []
            first_number = number
            size = 0
        previous = line
        if size <= limit:
            held.append(line)
            size += len(line)
            if size > limit:
                yield first_number, "".join(held)
                held = []
    if held:
        yield first_number, "".join(held)


def align(source: Source, start: int, end: int, starts_record: StartsRecord) -> ByteRange:
    """Move both ends of a range of bytes forward to where records start, so that adjoining ranges still adjoin."""
    first = _next_record(source, start, end, starts_record) if start < end else None
    if first is None:
        return start, start
    last = _next_record(source, end, source.file.size, starts_record)
    return first, last or source.file.size


def _next_record(source: Source, offset: int, give_up_at: int, starts_record: StartsRecord) -> int | None:
    """Find the first offset from `offset` on at which a record can be seen to start."""
    if offset in (0, source.file.size):
        return offset
    position = offset - 1
    previous = None
    is_line_start = False
    with open_bytes(source, (position, source.file.size)) as stream:
        reader = io.BufferedReader(stream)  # type: ignore[type-var]
        for data in iter(lambda: reader.readline(_BLOCK_SIZE), b""):
            if is_line_start:
                line = decode(io.BytesIO(data), "utf-8").read()
                if previous is not None and starts_record(previous, line):
                    return position
                previous = line
            if position >= give_up_at:
                return None
            position += len(data)
            is_line_start = data.endswith(b"\n")
    return source.file.size


def lines_before(source: Source, offset: int) -> int:
    with open_bytes(source, (0, offset)) as stream:
        blocks = iter(lambda: stream.read(_BLOCK_SIZE), b"")
        return sum(block.count(b"\n") for block in blocks)
