"""Text in one column of a table: CSV, TSV, Parquet and Arrow."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import pyarrow as pa

from bertscale import storage
from bertscale.errors import UserError, did_you_mean
from bertscale.readers.source import BadFile, BadRecord, Source, faults_of, open_bytes, read_lines

_OTHER_NAMES = {"content", "contents", "body", "document", "article", "raw_content"}
_DELIMITERS = ",\t;|"
_TITLE_LINES = 10  # how far down a header is looked for
_BATCH_ROWS = 64
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"


def matching_columns(columns: Sequence[str], text_field: str | None) -> list[str]:
    if text_field in columns:
        return [column for column in columns if column == text_field]
    for names in [{text_field.lower()}] if text_field else [{"text"}, _OTHER_NAMES]:
        if found := [column for column in columns if column.strip().lower() in names]:
            return found
    return []


def choose_column(source: Source, columns: Sequence[str], textual: Sequence[str], text_field: str | None) -> str:
    """The column that was asked for, or else has a usual name, or else is the only one that could hold strings."""
    found = matching_columns(columns, text_field) or ([] if text_field else textual)
    if len(found) == 1:
        return found[0]
    listed = ", ".join(repr(column[:40]) for column in columns[:30])
    name = source.file.location
    if text_field and not found:
        raise UserError(f"{name} has no column '{text_field}'.{did_you_mean(text_field, columns)} It has: {listed}.")
    raise UserError(f"Say which column of {name} holds the text, with text_field=. It has: {listed}.")


def find_header(source: Source, sample: str, text_field: str | None, is_table: bool) -> Source | None:
    """`source` with its delimiter, header and column; None for text that shows no sign of being a table."""
    lines = [f"{line}\n" for line in sample.split("\n")]
    unnamed: list[str] = []  # the first row that could be a header, though no column of it is the text
    for number, line in enumerate(lines[:_TITLE_LINES], 1):
        delimiter = max(source.delimiter + _DELIMITERS, key=line.count)
        header = _header(line, delimiter)
        is_named = bool(matching_columns(header, text_field))
        is_bare = all(re.fullmatch(r"(\w[\w.-]{0,40})?", cell) for cell in header) and sum(map(bool, header)) > 1
        if not (is_named or is_bare):
            continue
        quoted, unquoted = (_fit(lines[number:], delimiter, kind, len(header)) for kind in ("csv", "tsv"))
        is_prose = any(cell.startswith(" ") for cell in header) or (len(header) == 1 and line != "text\n")
        if not is_table and (is_prose or max(quoted, unquoted) < 0.9):
            continue
        if is_named:
            kind = "tsv" if delimiter == "\t" and unquoted > quoted else "csv"
            column = choose_column(source, header, [], text_field)
            kind = kind if source.format == "auto" else source.format
            return replace(source, format=kind, delimiter=delimiter, header_line=number, column=column)
        unnamed = unnamed or header
    if unnamed or is_table:
        first = sample.strip().partition("\n")[0]
        choose_column(source, unnamed or first.split(max(_DELIMITERS, key=first.count)), [], text_field)  # raises
    return None


def _header(line: str, delimiter: str) -> list[str]:
    """Names may be quoted even in a table whose cells are not."""
    return next(csv.reader([line.lstrip("\ufeff")[:10_000]], delimiter=delimiter))


def _reader(lines: Iterable[str], delimiter: str, kind: str) -> Any:
    csv.field_size_limit(2**31 - 1)  # `csv_cells` applies our own limit
    quoting = csv.QUOTE_NONE if kind == "tsv" else csv.QUOTE_MINIMAL
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True)  # type: ignore[arg-type]


def _fit(lines: list[str], delimiter: str, kind: str, width: int) -> float:
    """The share of rows that have the header's width."""
    reader, fits = _reader(lines, delimiter, kind), []
    while reader.line_num < len(lines):
        try:
            if row := next(reader):
                fits.append(len(row) == width)
        except csv.Error as error:
            if "end of data" not in str(error) or not fits:  # a sample may end inside a row
                fits.append(False)
    return sum(fits) / max(len(fits), 1)


def csv_cells(source: Source, limit: int) -> Iterator[tuple[int, str | BadRecord]]:
    row_chars = 0

    def lines() -> Iterator[str]:
        nonlocal row_chars
        for number, line in islice(read_lines(source, limit), source.header_line - 1, None):
            if (row_chars := row_chars + len(line)) > limit:
                raise BadFile(f"has a row larger than max_record_mb, or a quote that never closes, by line {number}")
            yield line

    rest = lines()
    header, reader = _header(next(rest), source.delimiter), _reader(rest, source.delimiter, source.format)
    column = header.index(source.column or "")
    while True:
        line, row_chars = source.header_line + 1 + reader.line_num, 0
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield line, BadRecord(f"its quotes do not match ({error}). If this table quotes nothing, set format=tsv")
            continue
        if row == header or not "".join(row).strip():  # files that were joined repeat their header
            continue
        if len(row) == len(header):
            yield line, row[column]
        else:
            yield line, BadRecord(f"it has {len(row)} cells, and the header has {len(header)}")


@contextmanager
def _open_parquet(source: Source) -> Iterator[Any]:
    from pyarrow import parquet

    with storage.open_file(source.file.location) as file, faults_of(source):
        yield parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)


@contextmanager
def _open_arrow(source: Source) -> Iterator[tuple[pa.Schema, Iterator[pa.RecordBatch]]]:
    with storage.open_file(source.file.location) as file, faults_of(source):
        if file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            yield reader.schema, map(reader.get_batch, range(reader.num_record_batches))
            return
        # A stream that is cut between two batches reads without any error.
        if not source.compression and file.read_at(8, max(file.size() - 8, 0)) != _END_OF_STREAM:
            raise BadFile("is cut short: it lacks the mark that ends an Arrow stream")
    with open_bytes(source) as stream:
        reader = pa.ipc.open_stream(stream)
        yield reader.schema, iter(reader)


def find_arrow_column(source: Source, text_field: str | None) -> Source:
    if source.format == "parquet":
        with _open_parquet(source) as file:
            schema, source = file.schema_arrow, replace(source, row_groups=max(file.num_row_groups, 1))
    else:
        with _open_arrow(source) as (schema, _):
            pass
    textual = [field.name for field in schema if "string" in str(field.type)]  # also lists and dictionaries of them
    return replace(source, column=choose_column(source, schema.names, textual, text_field))


def parquet_cells(source: Source, part: int, parts: int) -> Iterator[tuple[int, pa.Scalar]]:
    """One of `parts` runs of rows. Only the row groups that hold them are read."""
    with _open_parquet(source) as file:
        start, end = (file.metadata.num_rows * index // parts for index in (part, part + 1))
        first = 0
        for group in range(file.num_row_groups):
            size = file.metadata.row_group(group).num_rows
            if first < end and first + size > start:
                batches = file.iter_batches(_BATCH_ROWS, [group], [source.column], use_threads=False)
                cells = enumerate((cell for batch in batches for cell in batch.column(0)), first + 1)
                yield from islice(cells, max(start - first, 0), end - first)
            first += size


def arrow_cells(source: Source) -> Iterator[tuple[int, pa.Scalar]]:
    def cells(batch: pa.RecordBatch) -> pa.Array:
        column = batch.column(source.column)
        column.validate(full=True)  # a damaged offset would otherwise crash the process
        return column

    with _open_arrow(source) as (_, batches):
        yield from enumerate((cell for batch in batches for cell in cells(batch)), 1)
