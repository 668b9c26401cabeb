"""Reading the sets of one run, each in the form that the first has."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import regex

from bertscale.config.finetune import FinetuneConfig
from bertscale.errors import UserError
from bertscale.finetune.glue import GLUE
from bertscale.finetune.kind import Item
from bertscale.finetune.reading.gold import with_gold
from bertscale.finetune.reading.items import read_items
from bertscale.finetune.reading.label_forms import LabelForms
from bertscale.finetune.reading.label_names import is_number
from bertscale.finetune.reading.tagged import Sentence
from bertscale.finetune.sequences import TextItem, has_pair
from bertscale.finetune.settings import TaskSettings
from bertscale.finetune.tasks import kind_of_task
from bertscale.readers.inputs import InputFile
from bertscale.text.scripts import UNSPACED_CHARACTER

logger = logging.getLogger(__name__)

_ROWS_TRIED = 200
_PROSE = regex.compile(rf"\p{{L}}\S{{0,20}}\s+\S{{1,40}}\s+\S|{UNSPACED_CHARACTER}{{6}}")  # about three words


class SetReader:
    def __init__(self, config: FinetuneConfig, task: TaskSettings) -> None:
        self.task = task  # it gains what the first set shows
        self.skipped: dict[str, Counter[str]] = {}  # for each set, the rows that were left out, by their label
        self._config = config
        self._label_forms = LabelForms()
        self._is_first = True

    def read(self, name: str, files: Sequence[InputFile], labelled: bool) -> list[Any]:
        config = self._config
        skipped = self.skipped[name] = Counter()
        kind = kind_of_task(config.task)
        found = read_items(kind, files, self.task, config.format, config.encoding, labelled, skipped, logs_columns=True)
        items = list(map(self._label_forms.unify, found))
        if labelled:
            items = [replace(item, gold=kind.gold(item)) for item in items]
        else:
            found = with_gold(items, kind, files, self.task, config.format, config.encoding)
            items = [replace(item, labelled=item.labelled and self._label_forms.unify(item.labelled)) for item in found]
        if skipped and not items:
            raise UserError(f"skip_labels= leaves no row of {name}. A set with no labels goes in test_file=.")
        if skipped:
            by_label = ", ".join(f"{count:,} with {label!r}" for label, count in skipped.most_common())
            logger.info(f"Of the {len(items) + skipped.total():,} records of {name}, these are left out: {by_label}.")
        if items and self._is_first:
            _warn_of_unread_text(items, config.task)
            self.task = _with_form_of(items, self.task)
            self._is_first = False
        return items

    def warn_if_none_skipped(self) -> None:
        if self._config.skip_labels and not any(self.skipped.values()):
            logger.warning(f"skip_labels={list(self.task.skip_labels)} has no effect, since no row has such a label.")


def _warn_of_unread_text(items: Sequence[Item], task_name: str) -> None:
    """Where one text is read, name each other column that mostly holds prose, since it may be the second."""
    if not isinstance(items[0], TextItem) or has_pair(items[0]) or task_name in GLUE:
        return
    origins = [item.origin for item in items[:_ROWS_TRIED] if item.origin]
    cells = (cell for origin in origins for cell in origin.other_columns.items())
    counts = Counter(name for name, value in cells if isinstance(value, str) and _PROSE.search(value))
    for name, count in counts.items():
        if count >= len(origins) / 2:
            logger.warning(
                f"The column {name[:40]!r} of {origins[0].file} holds text too, and is not used. "
                "To train on pairs, name the two columns with text_field= and pair_field=."
            )


def _with_form_of(items: Sequence[Item], task: TaskSettings) -> TaskSettings:
    """Later sets must have pairs if these items have, and their numbers must stand for the same labels."""
    names = items[0].label_names
    keeps_numbers = not names and all(isinstance(item, TextItem) and is_number(str(item.label)) for item in items)
    return replace(
        task,
        has_pairs=has_pair(items[0]),
        training_label_names=names,
        known_tags=tuple({tag for item in items if isinstance(item, Sentence) for tag in item.plain_tags or ()}),
        reads_class_names=task.reads_class_names and not keeps_numbers,
    )
