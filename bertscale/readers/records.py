"""Records with named columns, from tables, JSON and Parquet, by way of the corpus readers."""

import codecs
import csv
import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

from pyarrow import parquet

from bertscale import storage
from bertscale.errors import UserError, did_you_mean
from bertscale.readers import tables
from bertscale.readers.inputs import InputFile
from bertscale.readers.json_records import json_items, parse_json
from bertscale.readers.source import BadFile, BadRecord, Source, compression_of, faults_of, open_bytes, read_lines

logger = logging.getLogger(__name__)

Row = tuple[str, Any]  # where it is, as "FILE, line N", and its cells by column
_LIMIT = 1 << 30  # characters in one record: SQuAD's whole training set is one JSON value
_SAMPLE_LINES = 200
_IDS = ("id", "idx", "index")


@dataclass(frozen=True)
class Column:
    names: Sequence[str]  # it is the first of these that a file has
    setting: str  # by which a user names another
    required: bool = True
    is_named: bool = False  # by the user


@dataclass(frozen=True)
class Record:
    place: str
    id: str | int | None
    cells: dict[str, Any]  # by role, such as "text"

    def text(self, role: str) -> str:
        value = self.cells[role]
        if isinstance(value, list | dict | bytes):
            raise fault(self.place, f"its {role} is of type {type(value).__name__}, where one value should be")
        return checked("" if value is None else str(value), self.place)


def fault(place: str, reason: str) -> UserError:
    return UserError(f"{place}: {reason}" + ("" if reason.endswith("?") else "."))


def checked(text: str, place: str) -> str:
    """The readers turn bytes that do not decode into lone surrogates."""
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise UserError(f"{place}: this is not valid Unicode. If the file is in another encoding, set encoding=.")
    return text


@contextmanager
def _reading(file: InputFile) -> Iterator[None]:
    try:
        yield
    except BadFile as error:
        raise UserError(f"{file.location} {error}.") from error


def open_source(file: InputFile, encoding: str) -> Source:
    """Its format is "parquet", "json", "csv" (a table, by its suffix) or "text" (which may yet be a table)."""
    source = Source(file, "text", compression_of(file))
    with _reading(file), open_bytes(source) as stream:
        head = stream.read(4096)
    if head.startswith(b"PAR1") and b"\0" in head:
        return replace(source, format="parquet")
    encoding = codecs.lookup(json.detect_encoding(head) if encoding == "auto" else encoding).name
    source = replace(source, encoding="utf-8-sig" if encoding == "utf-8" else encoding)
    start = head.decode(source.encoding, "replace").lstrip("\ufeff")
    if "\0" in start and "\ufffd" in start[:-1]:
        raise UserError(f"{file.location} is a binary file. Save it as CSV, TSV, JSONL or Parquet.")
    suffixes = set(file.location.lower().rpartition("/")[2].split(".")[1:])
    if re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', start) or suffixes & {"json", "jsonl", "ndjson"}:
        return replace(source, format="json")
    is_table = suffixes & {"csv", "tsv"}
    return replace(source, format="csv" if is_table else "text", delimiter="\t" if "tsv" in suffixes else ",")


def lines_of(source: Source) -> Iterator[tuple[int, str]]:
    with _reading(source.file):
        for number, line in read_lines(source, _LIMIT):
            yield number, line.lstrip("\ufeff")


def read_records(
    source: Source,
    columns: Mapping[str, Column],
    header: Sequence[str] = (),
    unnest: Callable[[Row], Iterable[Row]] = lambda row: [row],
) -> Iterator[Record]:
    """`header` stands in for that of a TSV that has none. Plain text will do where "text" is all that is required."""
    chosen: dict[tuple[str, ...], dict[str, str]] = {}
    with _reading(source.file):
        for outer in _rows(source, columns, header):
            for place, row in unnest(outer):
                if not isinstance(row, dict):
                    raise UserError(f"{place}: this should be a JSON object with named fields.")
                if tuple(row) not in chosen:
                    chosen[tuple(row)] = _choose(list(row), columns, place)
                    if len(chosen) == 1 and "label" in columns:  # they may have been guessed from their names
                        roles = ", ".join(f"{role} {name!r}" for role, name in chosen[tuple(row)].items())
                        logger.info(f"Columns of {source.file.location}: {roles}.")
                cells = {role: row[name] for role, name in chosen[tuple(row)].items()}
                identifier = cells.pop("id", None)
                yield Record(place, identifier if isinstance(identifier, int | None) else str(identifier), cells)


def _choose(found: list[str], columns: Mapping[str, Column], place: str) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for role, column in {**columns, "id": Column(_IDS, "", required=False)}.items():
        free = [name for name in found if name not in chosen.values()]
        matches = next(filter(None, (tables.matching_columns(free, name) for name in column.names)), [])
        if len(matches) > 1 and role != "id":
            raise UserError(f"{place}: more than one column is called {matches[0]!r}.")
        if matches:
            chosen[role] = matches[0]
        elif column.required:
            listed = ", ".join(repr(name[:40]) for name in found[:30])
            raise UserError(
                f"{place}: there is no column {column.names[0]!r}.{did_you_mean(column.names[0], free)} "
                f"The columns are: {listed}. Name the right one with {column.setting}=."
            )
    return chosen


def _rows(source: Source, columns: Mapping[str, Column], header: Sequence[str]) -> Iterator[Row]:
    name, required = source.file.location, [role for role, column in columns.items() if column.required]
    if source.format == "parquet":
        with storage.open_file(name) as file, faults_of(source):
            batches = parquet.ParquetFile(file, pre_buffer=False, page_checksum_verification=True).iter_batches(256)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{name}, row {number}", row
    elif source.format == "json":
        for number, item in json_items(source, _LIMIT):
            try:
                yield f"{name}, line {number}", parse_json(item)
            except BadRecord as error:
                raise UserError(f"{name}, line {number}: {error}.") from error
    elif table := _find_header(source, columns):
        yield from _table_rows(table, columns)
    elif header and any(line.count("\t") == len(header) - 1 for _, line in islice(lines_of(source), 10)):
        yield from _table_rows(replace(source, delimiter="\t", header_line=1), columns, header)
    elif source.format == "text" and required == ["text"] and not columns["text"].is_named:
        key = columns["text"].names[0]
        yield from ((f"{name}, line {n}", {key: line.rstrip("\n")}) for n, line in lines_of(source) if line.strip())
    else:  # the header lacks what is wanted, and is read only to say what it has
        top = [line for _, line in islice(lines_of(source), 10)] or [""]
        number, delimiter = max(((n, d) for n in range(len(top)) for d in "\t,;"), key=lambda at: _fit(top, *at))
        yield from _table_rows(replace(source, delimiter=delimiter, header_line=number + 1), columns)


def _fit(lines: list[str], number: int, delimiter: str) -> int:
    """How many lines from `number` on have as many delimiters as it has, which must be some."""
    count = lines[number].count(delimiter)
    return count and sum(line.count(delimiter) >= count for line in lines[number:])


def _find_header(source: Source, columns: Mapping[str, Column]) -> Source | None:
    sample = "".join(line for _, line in islice(lines_of(source), _SAMPLE_LINES))
    found = []
    for name in (name for column in columns.values() for name in column.names):
        with suppress(UserError):
            found.append(tables.find_header(source, sample, name, is_table=source.format == "csv"))
    return min(filter(None, found), key=lambda table: table.header_line, default=None)


def _table_rows(source: Source, columns: Mapping[str, Column], header: Sequence[str] = ()) -> Iterator[Row]:
    quoting = csv.QUOTE_MINIMAL
    if source.delimiter == "\t":
        # GLUE's TSVs quote nothing, and a spreadsheet's do. Read as quoted, two stray quotes would swallow all the
        # rows between them, so the whole file decides.
        quoting = max(csv.QUOTE_MINIMAL, csv.QUOTE_NONE, key=lambda way: _whole_rows(source, way))
    for number, cells in _cells(source, quoting):
        place = f"{source.file.location}, line {number}"
        if isinstance(cells, csv.Error):
            raise UserError(f"{place}: its quotes do not match ({cells}).")
        if not header:
            header = cells
            _choose(header, columns, place)
        elif len(cells) != len(header):
            raise UserError(f"{place}: it has {len(cells)} cells, and the table has {len(header)} columns.")
        elif cells != header or len(header) == 1:  # files that were joined repeat their header
            yield place, dict(zip(header, cells, strict=True))


def _whole_rows(source: Source, quoting: Any) -> tuple[bool, int]:
    """Whether all rows are as wide as the first when they are read this way, and how many are."""
    widths = Counter(None if isinstance(cells, csv.Error) else len(cells) for _, cells in _cells(source, quoting))
    first = next(iter(widths), None)
    return (len(widths) == 1, widths[first]) if first else (False, 0)


def _cells(source: Source, quoting: Any) -> Iterator[tuple[int, list[str] | csv.Error]]:
    """Each row that is not blank, from the header on, with the line that it starts at."""
    csv.field_size_limit(2**31 - 1)
    lines = (line for _, line in islice(lines_of(source), source.header_line - 1, None))
    header = next(lines, "")
    is_spaced = source.delimiter != "\t" and f"{source.delimiter} " in header  # as a table is typed by hand
    reader = csv.reader(
        chain([header], lines), delimiter=source.delimiter, quoting=quoting, skipinitialspace=is_spaced, strict=True
    )
    while True:
        number = source.header_line + reader.line_num
        try:
            if "".join(cells := next(reader)).strip():
                yield number, cells
        except csv.Error as error:
            yield number, error
        except StopIteration:
            return
