"""A label in the file of a GLUE task, whose own labels and their order are fixed."""

import logging
from collections.abc import Sequence
from typing import Any

from bertscale.finetune.glue import GLUE
from bertscale.finetune.kind import Item
from bertscale.finetune.reading.label_names import check_skipped, how_to_skip, label_name, label_text, names_for
from bertscale.finetune.settings import TaskSettings
from bertscale.readers.records import Record, fault

logger = logging.getLogger(__name__)


def glue_label(cell: Any, record: Record, task: TaskSettings) -> str:
    """Return GLUE's name for a label. A number counts in GLUE's order, unless it has one of GLUE's names."""
    if task.label_names or _are_glues(names_for(record, task), task):
        label = label_name(cell, record, task)
    else:
        label = label_text(cell, record.place, task)
    names = GLUE[task.name].labels
    known = {name: name for name in names} | {str(index): name for index, name in enumerate(names)}
    if _plain(label) not in known:
        reason = f"{label!r} is not a label of {task.name}, which has {', '.join(known)}. {how_to_skip(label)}"
        hint = ". A test set, which has no labels, goes in test_file=" if label == "-1" else ""
        raise fault(record.place, reason + hint)
    check_skipped(known[_plain(label)], task)
    return known[_plain(label)]


def warn_of_other_names(items: Sequence[Item], task: TaskSettings) -> None:
    for names in dict.fromkeys(item.label_names for item in items):
        if not _are_glues(names, task):
            logger.warning(
                f"The file's labels {', '.join(names[:30])} are taken to be, in order: "
                f"{', '.join(GLUE[task.name].labels)}. For another order, set label_names=."
            )


def _are_glues(names: Sequence[str], task: TaskSettings) -> bool:
    return set(map(_plain, names)) <= set(GLUE[task.name].labels)


def _plain(label: str) -> str:
    return label.lower().replace(" ", "_")
