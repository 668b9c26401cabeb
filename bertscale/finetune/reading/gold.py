"""The gold labels of files that are only predicted, which need have none and must not be refused for bad ones."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from bertscale.errors import UserError
from bertscale.finetune.kind import Item, TaskKind
from bertscale.finetune.reading.items import read_items
from bertscale.finetune.reading.tagged import Sentence
from bertscale.finetune.settings import TaskSettings
from bertscale.finetune.tasks import multilabel
from bertscale.readers.inputs import InputFile

logger = logging.getLogger(__name__)


def with_gold(
    items: Iterable[Any], kind: TaskKind, files: Sequence[InputFile], task: TaskSettings, format: str, encoding: str
) -> Iterator[Any]:
    """Give each item that was read from `files` the label that it has when its file is read as a dev set, if any."""
    by_location = {file.location: file for file in files}
    for location, its_items in groupby(items, key=lambda item: item.origin.file):
        labelled = _labelled_items(kind, by_location[location], task, format, encoding)
        upcoming = next(labelled, None)
        for item in its_items:
            if upcoming and (upcoming.origin.row, upcoming.text) == (item.origin.row, item.text):
                yield replace(item, gold=kind.gold(upcoming), labelled=upcoming, origin=upcoming.origin)
                upcoming = next(labelled, None)
            else:
                yield item


def _labelled_items(kind: TaskKind, file: InputFile, task: TaskSettings, format: str, encoding: str) -> Iterator[Any]:
    """Yield the items that have a label, up to the first whose label cannot be read."""
    if kind is not multilabel:  # there an empty cell is a text to which no label applies
        task = replace(task, skip_labels=(*task.skip_labels, ""))
    item = None
    try:
        for item in read_items(kind, [file], task, format, encoding, labelled=True):
            if not _has_foreign_tags(item, task):
                yield item
    except UserError as error:
        if item:
            logger.warning(f"{error} From there on, the file's predictions have no gold label.")


def _has_foreign_tags(item: Item, task: TaskSettings) -> bool:
    """The last column of a CoNLL file with no entities may hold parts of speech."""
    tags = set(item.plain_tags or ()) - {"O"} if isinstance(item, Sentence) else set()
    return bool(tags) and tags.isdisjoint(task.known_tags)
