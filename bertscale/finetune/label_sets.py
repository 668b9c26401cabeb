"""The ways in which a file gives a text several labels: a list, a delimited cell, or a flag for each label."""

import ast
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from bertscale.finetune.sequences import TextItem
from bertscale.readers.records import Record, checked, fault

NO_DELIMITER = "none"  # as `label_delimiter=`, it says that a cell is one label, whatever it holds
_USUAL_DELIMITERS = (",", ";", "|", " ")
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_MAX_LIST_CHARS = 100_000


def labels_in_cell(record: Record, delimiter: str | None, label_names: Sequence[str] | None) -> list[str]:
    """Return the labels of a list, of a list that is written out as text, or of a delimited cell."""
    cell = record.cells["label"]
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        raise fault(record.place, "its labels are missing. For a text with no label, write an empty list or text")
    values = cell if isinstance(cell, list) else _split(record.text("label").strip(), delimiter or ",", record.place)
    labels = [_label(value, record.place) for value in values]
    repeats = len(set(labels)) < len(labels)
    if not (repeats and all(label.lower() in _FLAGS for label in labels)):
        return labels
    if len(label_names or ()) != len(labels):
        remedy = f"Name those {len(labels):,}, in order, with label_names="
        raise fault(record.place, f"it has a 0 or a 1 for each label, in place of the labels that apply. {remedy}")
    return labels_in_flags(dict(zip(label_names or (), labels, strict=True)), record.place)


def labels_in_flags(flags: Mapping[str, Any], place: str) -> list[str]:
    """Return the labels whose flag is 1 or true."""
    labels = []
    for label, flag in flags.items():
        is_set = _FLAGS.get(str(flag).strip().lower())
        if is_set is None:
            raise fault(place, f"it has {str(flag)[:40]!r} for the label {label!r}, where 0 or 1 should be")
        if is_set:
            labels.append(label)
    return labels


def _split(cell: str, delimiter: str, place: str) -> list[Any]:
    if delimiter == NO_DELIMITER:
        return [cell] if cell else []
    if (values := _written_list(cell)) is not None:
        return values
    if cell.startswith("[") and cell.endswith("]"):
        raise fault(place, f"its labels {cell[:60]!r} are not a list as JSON or Python writes one")
    return [part for part in cell.split(delimiter) if part.strip()]


def _written_list(cell: str) -> list[Any] | None:
    """Return the list that JSON, Python or NumPy has written into a cell, or None if it holds none."""
    if len(cell) > _MAX_LIST_CHARS or not re.fullmatch(r"\[.*\]|\(.*,.*\)|\{.*\}", cell, re.DOTALL):
        return None
    # NumPy writes no commas, and Python would join the strings of ['a' 'b'].
    with_commas = re.sub(r"""(".*?(?<!\\)"|'.*?(?<!\\)'|[\d.]+)\s*,?""", r"\1,", cell)
    try:
        values = ast.literal_eval(with_commas)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return None
    return list(values) if isinstance(values, list | tuple | set) else None


def _label(value: Any, place: str) -> str:
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise fault(place, f"one of its labels is {str(value)[:40]!r}, where a name or a number should be")
    return re.sub(r"^(-?\d+)\.0$", r"\1", checked(str(value), place).strip())  # as pandas writes whole numbers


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
