"""CoNLL files: one word per line, in any number of columns, with blank lines between sentences."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from bertscale.readers.lines import read_whole_lines
from bertscale.readers.records import MAX_ROW_CHARS, checked, fault
from bertscale.readers.source import Source

TAG = re.compile(r"O|[BIESLU]-\S(.*\S)?")  # in IOB1, IOB2, BIOES or BILOU
_COMMENT = re.compile(r"-DOCSTART-|# ?[\w.]+( id)? ?= ?\S|# id \S+(\s|$)")
_ROWS_TRIED = 20


class Word(NamedTuple):
    place: str
    text: str
    tag: str  # "" where tags are not read


def is_conll(source: Source) -> bool:
    """Tell a CoNLL file by its name, or by the tags that end its first lines."""
    if re.search(r"\.(conll\w*|iob2?|bio|bioes)(\.\w+)?$", source.file.location.lower()):
        return True
    return all(len(cells) > 1 and TAG.fullmatch(cells[-1]) for cells in _first_rows(source))


def read_conll(source: Source, word_column: str | None, tag_column: str | None, labelled: bool) -> Iterator[list[Word]]:
    """Yield each sentence. Columns are numbered from 1.

    Unless they are given, words are in the first column that does not just number them, and tags are in the last.
    """
    if word_column is None:
        fewest_cells = 3 if labelled else 2
        is_numbered = all(len(cells) >= fewest_cells and cells[0].isdecimal() for cells in _first_rows(source))
        word_column = "2" if is_numbered else "1"
    sentence: list[Word] = []
    width = 0
    for number, line in read_whole_lines(source, MAX_ROW_CHARS):
        cells = _cells(line)
        if not cells or line.startswith("-DOCSTART-"):
            if sentence:
                yield sentence
            sentence = []
            continue
        if not sentence and _COMMENT.match(line) and not TAG.fullmatch(cells[-1]):
            continue
        place = source.place(number)
        width = width or len(cells)
        if len(cells) != width:
            raise fault(place, f"it has {len(cells)} columns, and the lines before it have {width}")
        if labelled and width == 1:
            raise fault(place, "it has a word but no tag. A CoNLL file's columns are separated by tabs or spaces")
        word = _cell(cells, word_column, place)
        tag = _cell(cells, tag_column or str(width), place) if labelled else ""
        sentence.append(Word(place, word, tag))
    if sentence:
        yield sentence


def _cells(line: str) -> list[str]:
    line = line.rstrip(" \t\n")
    if "\t" in line:
        return [cell.strip(" ") for cell in line.split("\t")]
    return re.findall("[^ ]+", line)


def _first_rows(source: Source) -> list[list[str]]:
    lines = (line for _, line in read_whole_lines(source, MAX_ROW_CHARS) if line.strip() and not _COMMENT.match(line))
    return [_cells(line) for line in islice(lines, _ROWS_TRIED)]


def _cell(cells: list[str], column: str, place: str) -> str:
    if not (column.isdecimal() and 1 <= int(column) <= len(cells)):
        numbers = f"numbered from 1 to {len(cells)}"
        raise fault(place, f"there is no column {column!r}. This CoNLL file's columns are {numbers}")
    return checked(cells[int(column) - 1], place)
