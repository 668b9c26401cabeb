"""Tables with no header, whose columns a user names by their numbers, from 1."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from bertscale.errors import UserError
from bertscale.readers.columns import ID_NAMES, text_columns
from bertscale.readers.formats import Sample, all_suffixes
from bertscale.readers.header import DELIMITERS, MIN_SHARE_OF_WHOLE_ROWS, NUMBER, Header, is_declared_table
from bertscale.readers.source import Source
from bertscale.readers.tables import numbered_header, split_rows

logger = logging.getLogger(__name__)

_LINES_TRIED = 200
_MIN_ROWS = 3  # fewer lines may have the same number of commas by chance
_CODE = re.compile(r"[!-~]*|\S{1,20}")  # an id, an address or a label; Chinese prose has no spaces either
_NAME = re.compile(r"([^\W\d][\w-]{0,30}( [\w-]{1,30}){0,2})?")  # as "Review Text", or pandas' blank first one


def numbered_table(sample: Sample, numbers: Sequence[int]) -> Header | None:
    """Return the table in which to count these columns, or None for text that shows no sign of being one.

    The first row is data, unless it calls a column `id` or `label`, or gives a wanted one a usual name for text.
    """
    is_table = is_declared_table(sample.source)
    delimiters = _delimiters(sample.source, has_several_columns=max(numbers) > 1)
    delimiter = max(delimiters, key=lambda tried: _share_of_whole_rows(_first_rows(sample, tried)))
    rows = _first_rows(sample, delimiter)
    if not rows or not (is_table or _share_of_whole_rows(rows) >= MIN_SHARE_OF_WHOLE_ROWS):
        return None
    first_row = rows[0]
    if len(first_row) < max(numbers):
        raise UserError(
            f"{sample.source.file.location} has no column {max(numbers)}: its first row has {len(first_row)} cell(s). "
            "No title may stand above a table whose columns are named by number."
        )

    source = replace(sample.source, delimiter=delimiter)
    lines = [f"{line}\n" for line in sample.text.split("\n")]
    names_text = text_columns([first_row[number - 1] for number in numbers], None)
    if names_text or any(cell.lower() in (*ID_NAMES, "label") for cell in first_row):
        number = next(number for number, line in enumerate(lines, 1) if line.strip(f" \n{delimiter}"))
        return Header(replace(source, header_line=number), lines[number - 1], lines[number:])
    if _may_be_names(first_row) and not all(map(_may_be_names, rows)):
        logger.warning(
            f"The first row of {source.file.location} is read as data: {', '.join(map(repr, first_row[:5]))}. "
            "If it is a header, give the columns by their names in place of their numbers."
        )
    source = replace(source, unnamed_columns=len(first_row))
    return Header(source, delimiter.join(numbered_header(source)), lines)


def refuse_columns_as_prose(sample: Sample) -> None:
    """Ask about a file that would be read as plain text, though its lines have a column of ids, labels or addresses."""
    for delimiter in DELIMITERS:
        rows = _first_rows(sample, delimiter)
        if len(rows) < _MIN_ROWS:
            continue
        [(width, count)] = Counter(map(len, rows)).most_common(1)
        columns = list(zip(*(row for row in rows if len(row) == width), strict=True))
        filled = [column for column in columns if any(map(str.strip, column))]  # a tab may indent a paragraph
        if len(filled) < 2 or count < MIN_SHARE_OF_WHOLE_ROWS * len(rows):
            continue
        is_punctuation = delimiter != "\t" and all(cell.startswith(" ") for cell in filled[1])
        if not is_punctuation and any(map(_holds_codes, filled)):
            cells = ", ".join(f"{number}: {column[0][:30]!r}" for number, column in enumerate(columns[:30], 1))
            raise UserError(
                f"{sample.source.file.location} may be a table with no header, whose columns are {cells}. Give the "
                "number of the text's column as text_field=, or set format=text to read whole lines."
            )


def _delimiters(source: Source, has_several_columns: bool) -> str:
    """List the delimiters that the table may have, the likeliest first."""
    suffixes = all_suffixes(source.file)
    if not has_several_columns and (source.format == "tsv" or "tsv" in suffixes):
        return "\t"  # it may be one column of text, commas and all
    return DELIMITERS if source.format == "csv" or "csv" in suffixes else "\t" + DELIMITERS


def _first_rows(sample: Sample, delimiter: str) -> list[list[str]]:
    """Split the first lines, as quoted or, where the format allows that and it fits better, as unquoted."""
    lines = [f"{line}\n" for line in sample.text.split("\n", _LINES_TRIED)[:_LINES_TRIED]]
    formats = [sample.source.format]
    if sample.source.format == "auto":
        formats = ["tsv", "csv"] if delimiter == "\t" else ["csv"]
    return max((split_rows(lines, format, delimiter) for format in formats), key=_share_of_whole_rows)


def _share_of_whole_rows(rows: Sequence[list[str]]) -> float:
    """Count the rows that are as wide as the first. One cell a row is what any wrong delimiter gives."""
    if not rows or len(rows[0]) == 1:
        return 0
    return sum(len(row) == len(rows[0]) for row in rows) / len(rows)


def _may_be_names(row: Sequence[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in row)


def _holds_codes(column: Sequence[str]) -> bool:
    return all(_CODE.fullmatch(cell.strip()) or NUMBER.fullmatch(cell) for cell in column)
