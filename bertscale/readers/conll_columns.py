"""Asking about a CoNLL file whose usual columns may not be the words and the tags."""

from collections.abc import Sequence
from itertools import islice

from bertscale.errors import UserError
from bertscale.readers.conll import TAG, conll_rows, usual_word_column
from bertscale.readers.source import Source

_SENTENCES_TRIED = 200


class ConllColumns:
    """The columns of a file's first sentences, numbered from 1."""

    def __init__(self, source: Source, labelled: bool) -> None:
        self._source = source
        self._labelled = labelled
        self._sentences = [[row.cells for row in rows] for rows in islice(conll_rows(source), _SENTENCES_TRIED)]
        rows = [cells for sentence in self._sentences for cells in sentence]
        self._columns = dict(enumerate(zip(*rows, strict=True), 1))

    def refuse_ids_as_words(self) -> None:
        """Refuse a first column that stays the same through each sentence, or has a digit in every cell."""
        number = int(usual_word_column(self._source, self._labelled))
        if len(self._columns) - self._labelled <= number:
            return  # no later column could hold the words
        longer = [sentence for sentence in self._sentences if len(sentence) > 1]
        is_constant = bool(longer) and all(len({cells[number - 1] for cells in rows}) == 1 for rows in longer)
        if is_constant or all(any(map(str.isdecimal, cell)) for cell in self._columns[number]):
            raise self._question(f"Column {number} looks like an id", "words", "text_field")

    def refuse_doubtful_tags(self, word_column: int) -> None:
        """Refuse the last column if another may be the one that is meant.

        CoNLL-2003's chunks are no rival to its entities, since they have other types.
        """
        if not self._columns:
            return
        last = len(self._columns)
        others = [number for number in self._columns if word_column < number < last]
        if others and not _holds_tags(self._columns[last]):
            raise self._question("The last column has no tags such as B-PER", "tags", "label_field")
        types = _types(self._columns[last])
        for number in others:
            its_types = _types(self._columns[number]) if _holds_tags(self._columns[number]) else set()
            if its_types and (its_types & types or not types):
                raise self._question(f"Columns {number} and {last} both hold tags", "tags", "label_field")

    def _question(self, doubt: str, role: str, setting: str) -> UserError:
        starts = [f"{number}: {' '.join(cells[:3])[:40]!r}" for number, cells in islice(self._columns.items(), 30)]
        return UserError(
            f"{self._source.file.location} has the columns {', '.join(starts)}. {doubt}, "
            f"so give the number of the {role}' column as {setting}=."
        )


def _holds_tags(cells: Sequence[str]) -> bool:
    """One bad tag is reported later, with its line."""
    return sum(bool(TAG.fullmatch(cell)) for cell in cells) > len(cells) / 2


def _types(tags: Sequence[str]) -> set[str]:
    return {tag[2:] for tag in tags if tag != "O"}
