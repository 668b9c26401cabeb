"""CoNLL files: one word per line, in any number of columns, with blank lines between sentences."""

import re
from collections.abc import Container, Iterator
from itertools import islice
from typing import NamedTuple

from bertscale.readers.lines import read_whole_lines
from bertscale.readers.records import MAX_ROW_CHARS, checked, fault
from bertscale.readers.source import Source

TAG = re.compile(r"O|[BIMESLU]-\S(.*\S)?")  # in IOB1, IOB2, BIOES, BMES or BILOU
_COMMENT = re.compile(r"-DOCSTART-|# ?[\w.]+( id)? ?= ?\S|# id \S+(\s|$)")
_ROWS_TRIED = 20
_CONLLU_COLUMNS = 10


class Word(NamedTuple):
    place: str
    text: str
    tag: str  # "" where tags are not read


class Row(NamedTuple):
    place: str
    cells: list[str]


def is_conll(source: Source, known_tags: Container[str] = ()) -> bool:
    """Tell a CoNLL file by its name, or by the tags that end its first lines."""
    if re.search(r"\.(conll\w*|iob2?|bio|bioes)(\.\w+)?$", source.file.location.lower()):
        return True
    rows = _first_rows(source)
    return all(len(cells) > 1 and (TAG.fullmatch(cells[-1]) or cells[-1] in known_tags) for cells in rows)


def usual_word_column(source: Source, labelled: bool) -> str:
    """Return the number of the first column that does not just number the words."""
    return "2" if _is_numbered(_first_rows(source), fewest_cells=3 if labelled else 2) else "1"


def read_conll(source: Source, word_column: str | None, tag_column: str | None, labelled: bool) -> Iterator[list[Word]]:
    """Yield each sentence. Columns are numbered from 1, and the tags are in the last unless another is given."""
    word_column = word_column or usual_word_column(source, labelled)
    for rows in conll_rows(source):
        place, cells = rows[0]
        if labelled and len(cells) == 1:
            raise fault(place, "it has a word but no tag. A CoNLL file's columns are separated by tabs or spaces")
        tag_column = tag_column or str(len(cells))
        yield [Word(row.place, _cell(row, word_column), _cell(row, tag_column) if labelled else "") for row in rows]


def conll_rows(source: Source) -> Iterator[list[Row]]:
    """Yield the rows of each sentence, which are all of one width."""
    is_numbered = _is_numbered(_first_rows(source))
    sentence: list[Row] = []
    width = 0
    for number, line in read_whole_lines(source, MAX_ROW_CHARS):
        cells = _cells(line)
        if not cells or line.startswith("-DOCSTART-"):
            if sentence:
                yield sentence
            sentence = []
            continue
        is_comment = _COMMENT.match(line) or (is_numbered and line.startswith("#"))
        if (is_comment and not sentence and not TAG.fullmatch(cells[-1])) or _is_no_word(cells):
            continue
        place = source.place(number)
        width = width or len(cells)
        if len(cells) != width:
            raise fault(place, f"it has {len(cells)} columns, and the lines before it have {width}")
        sentence.append(Row(place, cells))
    if sentence:
        yield sentence


def _is_no_word(cells: list[str]) -> bool:
    """CoNLL-U has a row such as 1-2 for a contraction of the next two words, and one such as 1.1 for an elided word."""
    is_extra = len(cells) == _CONLLU_COLUMNS and re.fullmatch(r"\d+[-.]\d+", cells[0]) and cells[6] == "_"
    return bool(is_extra) and not TAG.fullmatch(cells[-1])


def _is_numbered(rows: list[list[str]], fewest_cells: int = 3) -> bool:
    return bool(rows) and all(len(cells) >= fewest_cells and cells[0].isdecimal() for cells in rows)


def _cells(line: str) -> list[str]:
    line = line.rstrip(" \t\n")
    if "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t")]
    return re.findall("[^ ]+", line)


def _first_rows(source: Source) -> list[list[str]]:
    lines = (line for _, line in read_whole_lines(source, MAX_ROW_CHARS) if line.strip() and not _COMMENT.match(line))
    rows = [cells for cells in map(_cells, islice(lines, _ROWS_TRIED)) if not _is_no_word(cells)]
    without_comments = [cells for cells in rows if not cells[0].startswith("#")]
    return without_comments if _is_numbered(without_comments) else rows


def _cell(row: Row, column: str) -> str:
    place, cells = row
    if not (column.isdecimal() and 1 <= int(column) <= len(cells)):
        numbers = f"numbered from 1 to {len(cells)}"
        raise fault(place, f"there is no column {column!r}. This CoNLL file's columns are {numbers}")
    return checked(cells[int(column) - 1], place)
