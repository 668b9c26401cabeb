"""CoNLL files: a word a line, in any number of columns, with blank lines between sentences."""

import re
from collections.abc import Iterator
from itertools import chain, islice

from bertscale.finetune.tags import is_tag
from bertscale.finetune.task import TaskSettings
from bertscale.readers.records import checked, fault, lines_of
from bertscale.readers.source import Source

Word = tuple[str, str, str]  # its place, its text and its tag
_NOT_A_WORD = re.compile(r"-DOCSTART-|# ?[\w.]+( id)? ?= ?\S|# id \S+(\s|$)").match


def _cells(line: str) -> list[str]:
    line = line.rstrip(" \t\n")
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.findall("[^ ]+", line)


def _first_rows(source: Source) -> list[list[str]]:
    lines = (line for _, line in lines_of(source) if line.strip() and not _NOT_A_WORD(line))
    return [_cells(line) for line in islice(lines, 20)]


def is_conll(source: Source) -> bool:
    """By its name, or by the tags that end its first lines."""
    is_tagged = all(len(cells) > 1 and is_tag(cells[-1]) for cells in _first_rows(source))
    return is_tagged or bool(re.search(r"\.(conll\w*|iob2?|bio|bioes)(\.\w+)?$", source.file.location.lower()))


def read_conll(source: Source, task: TaskSettings, labelled: bool) -> Iterator[list[Word]]:
    """Words are in the first column that does not just number them, and tags in the last, unless the task says."""
    is_numbered = all(len(cells) > 1 + labelled and cells[0].isdecimal() for cells in _first_rows(source))
    remembered = task.also_text if (task.also_text or "").isdecimal() else None
    words = task.text_field or remembered or ("2" if is_numbered else "1")
    name, sentence, width = source.file.location, list[Word](), 0
    for number, line in chain(lines_of(source), [(0, "")]):
        place, cells = f"{name}, line {number}", _cells(line)
        is_break = not cells or line.startswith("-DOCSTART-")
        if is_break and sentence:
            yield sentence
            sentence = []
        if is_break or (not sentence and _NOT_A_WORD(line) and not is_tag(cells[-1])):
            continue
        width = width or len(cells)
        if len(cells) != width:
            raise fault(place, f"it has {len(cells)} columns, and the lines before it have {width}")
        if labelled and width == 1:
            raise fault(place, "it has a word but no tag. A CoNLL file's columns are parted by tabs or spaces")
        word = cells[_index(words, width, place)]
        tag = cells[_index(task.label_field or str(width), width, place)] if labelled else ""
        sentence.append((place, checked(word, place), checked(tag, place)))


def _index(field: str, width: int, place: str) -> int:
    if not (field.isdecimal() and 1 <= int(field) <= width):
        raise fault(place, f"there is no column {field!r}. This CoNLL file's columns are numbered from 1 to {width}")
    return int(field) - 1
