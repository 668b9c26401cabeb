"""Which file handles which task, and whether a model's own head fits a task's labels."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from bertscale.errors import UserError
from bertscale.finetune.glue import GLUE
from bertscale.finetune.task import Item, Kind, Prediction, TaskSettings
from bertscale.finetune.tasks import classification, question_answering, tagging
from bertscale.model.folder import ModelFolder
from bertscale.model.heads import Head, HeadKind, make_head, stored_head
from bertscale.readers.inputs import InputFile
from bertscale.readers.records import open_source

logger = logging.getLogger(__name__)

KINDS: dict[HeadKind, Kind] = {"sequence": classification, "token": tagging, "span": question_answering}


def head_kind(task: str) -> HeadKind:
    return "span" if task in ("squad", "squad2") else "token" if task == "ner" else "sequence"


def read_items(
    kind: Kind, files: Sequence[InputFile], task: TaskSettings, encoding: str, labelled: bool
) -> Iterator[Any]:
    first = None
    for file in files:
        item = None
        for item in kind.read(open_source(file, encoding), task, labelled):
            first = first or item
            if has_pair(item) != has_pair(first):
                has, lacks = (item, first) if has_pair(item) else (first, item)
                raise UserError(f"{has.place} has a second text, and {lacks.place} has none.")
            yield item
        if item is None:
            raise UserError(f"{file.location} holds no records.")


def has_pair(item: Item) -> bool:
    return isinstance(item, classification.Text) and item.pair is not None


def with_ids(items: Sequence[Item], predictions: Sequence[Prediction], first: int = 0) -> list[Prediction]:
    """A record with no id of its own is known by its number."""
    numbered = enumerate(zip(items, predictions, strict=True), first)
    return [{"id": number if item.id is None else item.id} | row for number, (item, row) in numbered]


def choose_head(init: ModelFolder, task: TaskSettings, labels: tuple[str, ...], trains: bool) -> tuple[Head, bool]:
    """The head for a task whose data has `labels`, and whether it is the one that `init` came with."""
    kind, stored = head_kind(task.name), stored_head(init)
    is_regression = task.name in classification.REGRESSION
    if stored and stored.kind == kind:
        names = _rename(stored.labels, labels, task) if stored.is_regression == is_regression else None
        if names is not None:
            logger.info(f"init={init.source} keeps its head" + (f": {', '.join(names[:30])}." if names else "."))
            return make_head(init.config, kind, names), True
        clash = f"init={init.source} has the labels {list(stored.labels[:30])}, and the data has {list(labels[:30])}"
        if not trains:
            raise UserError(f"{clash}, so it cannot be scored. Rename them in the data or in its config.json.")
        logger.warning(f"{clash}, so it gets a new head.")
    elif not trains:
        logger.warning(f"init={init.source} has no head for task={task.name}, so an untrained one is scored.")
    if len(labels) == 1 and not is_regression:
        raise UserError(f"Every label in the data is {labels[0]!r}, so there is nothing to tell apart.")
    return make_head(init.config, kind, labels), False


def _rename(stored: tuple[str, ...], wanted: tuple[str, ...], task: TaskSettings) -> tuple[str, ...] | None:
    """A head's labels, in its own order but in the data's spelling; None if it lacks some of the data's."""
    if set(wanted) <= set(stored):
        return stored
    if task.name in classification.REGRESSION:
        return wanted
    numbers = tuple(map(str, range(len(stored))))
    is_unnamed = tuple(label.removeprefix("LABEL_") for label in stored) == numbers
    if is_unnamed and len(wanted) == len(stored) and (task.name in GLUE or wanted == numbers):
        logger.warning(f"The model's labels have no names, so they are taken to be, in order: {', '.join(wanted)}.")
        return wanted
    spelling = {label.casefold(): label for label in wanted}
    renamed = tuple(spelling.get(label.casefold(), label) for label in stored)
    return renamed if set(wanted) <= set(renamed) and len(set(renamed)) == len(renamed) else None
