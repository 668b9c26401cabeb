"""Finding a table's header and delimiter, and so telling a table from plain text.

The first row is the header. A later row is taken only if it names a wanted column and all that stands above it is a
title, so a cell that happens to say "text" never turns its row into the header.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from bertscale.readers.columns import ID_NAMES
from bertscale.readers.formats import Sample, all_suffixes, last_suffix
from bertscale.readers.source import Source
from bertscale.readers.tables import measure_fit, split_header, split_rows

WantedAmong = Callable[[Sequence[str]], list[str]]  # picks, from a row's cells, the names of wanted columns

DELIMITERS = ",\t;|"
_TITLE_LINES = 10  # how far down a header is looked for
MIN_SHARE_OF_WHOLE_ROWS = 0.9  # in a file whose name does not say that it is a table
_USUAL_NAMES = {*ID_NAMES, "label"}
_IDENTIFIER = re.compile(r"(\w[\w.-]{0,40})?")
NUMBER = re.compile(r"\s*[-+]?\d[\d.,:/ -]*")  # or a date, or a time
_TITLE_CELL = re.compile(r"^# |^sep=|:\s*$|\d[-/.]\d\d?[-/.]\d")  # as in "Exported:" or "2024-01-31"


@dataclass(frozen=True)
class Header:
    source: Source  # with the delimiter and the header's line
    line: str
    body: list[str]  # the sample's lines below it

    @cached_property
    def names(self) -> list[str]:
        return split_header(self.line, self.source.delimiter)

    def wanted(self, wanted_among: WantedAmong) -> list[str]:
        """Return the wanted names that this row has. A number with another below it is data, and no name."""
        return [name for name in wanted_among(self.names) if not (name.isdecimal() and self._has_number_below(name))]

    def _has_number_below(self, name: str) -> bool:
        rows = split_rows([self.line, *self.body], "csv", self.source.delimiter)[1:]
        index = self.names.index(name)
        return not rows or len(rows[0]) <= index or bool(NUMBER.fullmatch(rows[0][index]))


def is_declared_table(source: Source) -> bool:
    """Say whether `format=` or the file's suffix calls it a table."""
    return source.format in ("csv", "tsv") or last_suffix(source.file) in ("csv", "tsv")


def find_header(sample: Sample, wanted_among: WantedAmong, must_be_table: bool = False) -> Header | None:
    """Return the header, which may lack the wanted columns; or None for text that shows no sign of being a table."""
    source = sample.source
    suffixes = all_suffixes(source.file)
    must_be_table = must_be_table or is_declared_table(source)
    may_be_untidy = must_be_table or "csv" in suffixes or "tsv" in suffixes
    preferred_delimiter = "\t" if source.format == "tsv" or "tsv" in suffixes else ","
    rows = _first_rows(sample, preferred_delimiter)

    for index, row in enumerate(rows):
        wanted = row.wanted(wanted_among)
        if not wanted or not (may_be_untidy or _heads_a_tidy_table(row)):
            continue
        if index > 0 and len(row.names) == 1 and not may_be_untidy:
            continue  # a line of prose that says "text"
        for earlier in rows[:index]:
            if _is_header_above(earlier, row, wanted):
                return earlier
        return row

    if must_be_table and rows:
        for delimiter in DELIMITERS:  # a name may hold more of another delimiter than the header has of its own
            row = replace(rows[0], source=replace(rows[0].source, delimiter=delimiter))
            if row.wanted(wanted_among):
                return row
    for row in rows:
        is_identifiers = all(_IDENTIFIER.fullmatch(name) for name in row.names) and _num_filled(row) > 1
        if is_identifiers and (must_be_table or _heads_a_tidy_table(row)):
            return row
    if must_be_table and rows:
        return next((row for row in rows if _num_filled(row) > 1), rows[0])
    return None


def _first_rows(sample: Sample, preferred_delimiter: str) -> list[Header]:
    """Read each of the first lines that is not blank as a header, with the delimiter that it has most of."""
    lines = [f"{line}\n" for line in sample.text.split("\n")]
    start = next((index for index, line in enumerate(lines) if line.strip()), 0)
    rows = []
    for number, line in enumerate(lines[start : start + _TITLE_LINES], start + 1):
        delimiter = max(preferred_delimiter + DELIMITERS, key=line.count)
        row = Header(replace(sample.source, delimiter=delimiter, header_line=number), line, lines[number:])
        if _num_filled(row):
            rows.append(row)
    return rows


def _heads_a_tidy_table(row: Header) -> bool:
    is_prose = _is_spaced(row) or (len(row.names) == 1 and row.line != "text\n")
    return not is_prose and _share_of_whole_rows(row) >= MIN_SHARE_OF_WHOLE_ROWS


def _is_header_above(earlier: Header, row: Header, wanted: Sequence[str]) -> bool:
    """Say whether `earlier` is the table's header and `row` is data, though `row` has a cell like a wanted name."""
    has_same_columns = earlier.source.delimiter == row.source.delimiter and len(earlier.names) == len(row.names)
    # The first column does not count, since pandas leaves it unnamed.
    names_every_column = has_same_columns and all(
        name.strip() for name, cell in zip(earlier.names[1:], row.names[1:], strict=True) if cell
    )
    holds_a_number = any(NUMBER.fullmatch(cell) for cell in row.names)
    if names_every_column and holds_a_number:
        return True
    if not has_same_columns and _num_filled(earlier) > 1 and _share_of_whole_rows(earlier) == 1:
        return True  # `row` is a line of a quoted cell, or was split at a delimiter that is part of a text

    column_names = {name.strip().lower() for name in row.names if name in wanted or name.lower() in _USUAL_NAMES}
    if len(column_names) > 1 or _reads_as_title(earlier, row):
        return False
    if holds_a_number:
        return _num_filled(earlier) >= max(_num_filled(row) - 1, 2)  # R writes no name for its row numbers
    return names_every_column


def _reads_as_title(earlier: Header, row: Header) -> bool:
    if any(map(_TITLE_CELL.search, earlier.names)) or _is_set_off(earlier, row):
        return True
    if len(row.names) == 1:
        return row.source.header_line == 2 and " " in earlier.line.strip()
    return _is_spaced(earlier) and not _is_spaced(row)  # as in "Reviews, 2024"


def _is_set_off(earlier: Header, row: Header) -> bool:
    """Say whether a blank row stands between the two, in a table that does not have one after every row."""

    def is_blank(line: str) -> bool:
        return not line.strip(f" \n{DELIMITERS}")

    between = earlier.body[: row.source.header_line - earlier.source.header_line - 1]
    is_double_spaced = bool(row.body) and is_blank(row.body[0])
    return any(map(is_blank, between)) and not is_double_spaced


def _share_of_whole_rows(row: Header) -> float:
    width = len(row.names)
    return max(measure_fit(row.body, format, row.source.delimiter, width).share for format in ("csv", "tsv"))


def _num_filled(row: Header) -> int:
    return sum(bool(name.strip()) for name in row.names)


def _is_spaced(row: Header) -> bool:
    return any(name.startswith(" ") for name in row.names)
