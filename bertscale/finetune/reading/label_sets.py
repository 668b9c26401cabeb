"""The ways in which a file gives a text several labels: a list, a delimited cell, or a flag for each label."""

import ast
import json
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from bertscale.finetune.reading.label_names import as_written, check_skipped, how_to_skip, label_name
from bertscale.finetune.sequences import TextItem
from bertscale.finetune.settings import TaskSettings
from bertscale.readers.columns import Column
from bertscale.readers.records import Record, fault

NO_DELIMITER = "none"  # as `label_delimiter=`, it says that a cell is one label, whatever it holds
_USUAL_DELIMITERS = (",", ";", "|", " ")
_FLAGS = {"0": False, "false": False, "1": True, "true": True}
_MAX_LIST_CHARS = 1_000_000
_LIST_ITEM = re.compile(r"""("(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|[\w.]+)\s*,?""")


def flag_columns(task: TaskSettings) -> dict[str, Column]:
    """Return a column for each of `label_names`, by its role. A table that has them all needs no column of labels."""
    names = () if task.label_field else task.label_names
    return {f"label {number}": Column([name], "label_names", is_required=False) for number, name in enumerate(names, 1)}


def labels_of(record: Record, task: TaskSettings) -> list[str]:
    """Return the names of a record's labels, or raise `SkippedLabel`."""
    roles = [f"label {number}" for number in range(1, len(task.label_names) + 1)]
    if roles and all(role in record.cells for role in roles):
        labels = _flagged([record.cells[role] for role in roles], record.place, task)
    elif "label" in record.cells:
        labels = _in_cell(record, task)
    else:
        missing = next(name for name, role in zip(task.label_names, roles, strict=True) if role not in record.cells)
        remedy = "Name a column of labels with label_field=, or one column for each label with label_names="
        raise fault(record.place, f"there is no column 'labels', and none for the label {missing!r}. {remedy}")
    for label in labels:
        check_skipped(label, task)
    return labels


def _in_cell(record: Record, task: TaskSettings) -> list[str]:
    values = record.cells["label"]
    if not isinstance(values, list):
        text = as_written(values, record.place)
        if not text:
            check_skipped("", task)
        if not text and not isinstance(values, str | bytes):
            remedy = f"For a text to which no label applies, write []. {how_to_skip('')}"
            raise fault(record.place, f"its labels are missing. {remedy}")
        values = _split(text, task.label_delimiter or ",", record.place)
    written = [as_written(value, record.place).lower() for value in values]
    if len(set(written)) == len(written) or not set(written) <= _FLAGS.keys():
        return [label_name(value, record, task) for value in values]
    if len(task.label_names) != len(values):
        remedy = f"Name those {len(values):,}, in order, with label_names="
        raise fault(record.place, f"it has a 0 or a 1 for each label, in place of the labels that apply. {remedy}")
    return _flagged(values, record.place, task)


def _flagged(flags: Sequence[Any], place: str, task: TaskSettings) -> list[str]:
    """Return those of `label_names` whose flag is 1 or true."""
    labels = []
    for label, cell in zip(task.label_names, flags, strict=True):
        flag = as_written(cell, place)
        check_skipped(flag, task)
        if flag.lower() not in _FLAGS:
            raise fault(place, f"it has {flag[:40]!r} for {label!r}, where 0 or 1 should be. {how_to_skip(flag[:40])}")
        if _FLAGS[flag.lower()]:
            labels.append(label)
    return labels


def _split(cell: str, delimiter: str, place: str) -> list[Any]:
    if delimiter == NO_DELIMITER:
        return [cell] if cell else []
    if (values := _written_list(cell)) is not None:
        return values
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        raise fault(place, f"its labels {cell[:60]!r} are not a list as JSON or Python writes one")
    return [part for part in cell.split(delimiter) if part.strip()]


def _written_list(cell: str) -> list[Any] | None:
    """Return the list that JSON, Python or NumPy has written into a cell, or None if it holds none."""
    if len(cell) > _MAX_LIST_CHARS or not re.fullmatch(r"\[.*\]|\(.*,.*\)|\{.*\}", cell, re.DOTALL):
        return None
    for parse in (json.loads, _parse_python):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            values = parse(cell)
            return list(values) if isinstance(values, list | tuple | set) else None
    return None


def _parse_python(cell: str) -> Any:
    """NumPy writes no commas, and Python would join the strings of ['a' 'b']. So each item is given one."""
    return ast.literal_eval(_LIST_ITEM.sub(r"\1,", cell))


def refuse_lists_as_classes(items: Sequence[TextItem]) -> None:
    """Refuse the items of a classification if their labels look like lists of labels."""
    places = {item.label: item.place for item in reversed(items)}
    classes = list(dict.fromkeys(item.label for item in items))
    written_lists = [label for label in classes if _written_list(label) is not None]
    joined = find_joined(classes, _USUAL_DELIMITERS[:-1])
    if not written_lists and not joined:
        return
    label, delimiter = joined if joined and not written_lists else (written_lists[0], ",")
    setting = "" if delimiter == "," else f" label_delimiter='{delimiter}'"
    raise fault(
        places[label],
        f"its label {label[:60]!r} looks like a list of labels. For several labels a text, set task=multilabel"
        f"{setting}. If these {len(classes):,} really are classes, set label_delimiter={NO_DELIMITER}",
    )


def refuse_other_delimiter(places: Mapping[str, str]) -> None:
    """Refuse labels that seem to be several, joined by something other than a comma. `places` has each label's."""
    if joined := find_joined(list(places), _USUAL_DELIMITERS[1:]):
        label, delimiter = joined
        raise fault(
            places[label],
            f"its label {label[:60]!r} looks like several. If it is, set label_delimiter='{delimiter}'. "
            "If it is one label, set label_delimiter=','",
        )


def find_joined(labels: Sequence[str], delimiters: Sequence[str]) -> tuple[str, str] | None:
    """Return a label whose parts all occur in other labels too, and the delimiter between those parts.

    Words recur in the names of labels, so those that a space parts must each be a whole label.
    """
    for delimiter in delimiters:
        parts = {label: {part.strip() for part in label.split(delimiter)} - {""} for label in labels}
        counts = Counter(part for its_parts in parts.values() for part in its_parts)
        recurring = set(labels) if delimiter == " " else {part for part, count in counts.items() if count > 1}
        for label, its_parts in parts.items():
            if len(its_parts) > 1 and its_parts <= recurring:
                return label, delimiter
    return None
