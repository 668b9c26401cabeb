"""The ways in which a file gives a text several labels: a list, a delimited cell, or a flag for each label."""

import ast
import json
import re
import shlex
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from bertscale.errors import UserError
from bertscale.finetune.reading.label_names import (
    SkippedLabel,
    as_written,
    check_skipped,
    how_to_skip,
    label_name,
    names_for,
)
from bertscale.finetune.settings import TaskSettings
from bertscale.readers.columns import Column
from bertscale.readers.records import Record, fault

NO_DELIMITER = "none"  # as `label_delimiter=`, it says that a cell is one label, whatever it holds
_ESCAPES = {"\n": r"\n", "\r": r"\r", "\t": r"\t"}  # as `label_delimiter=` is typed
_FLAGS = {"0": False, "false": False, "1": True, "true": True}
_MARKS = _FLAGS | dict.fromkeys(["no", "n"], False) | dict.fromkeys(["yes", "y", "x", "✓", "✔"], True)  # in a column
_MAX_LIST_CHARS = 1_000_000
_LIST_ITEM = re.compile(r"""("(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|[\w.]+)\s*,?""")


class LabelForm(NamedTuple):
    """How the labels of a whole file are read."""

    has_flags: bool  # a list has a 0 or a 1 for each label, in place of the labels that apply
    blank_is_zero: bool  # in a label's own column
    is_in_doubt: bool = False  # its lists could as well be flags as not


def flag_columns(task: TaskSettings) -> dict[str, Column]:
    """Return a column for each of `label_names`, by its role. A table that has them all needs no column of labels."""
    names = () if task.label_field else task.label_names
    return {f"label {number}": Column([name], "label_names", is_required=False) for number, name in enumerate(names, 1)}


def find_form(records: Iterable[Record], task: TaskSettings) -> LabelForm:
    """Decide by all the records of a file, since [1, 0] alone may be two labels or the first of two."""
    if task.label_form:
        return LabelForm(has_flags=task.label_form == "flags", blank_is_zero=task.label_form == "flags")
    marks: set[bool | None] = set()
    lists: set[tuple[bool | None, ...]] = set()  # None stands for what is no flag
    has_class_names = False
    for record in records:
        with suppress(UserError, SkippedLabel):
            if cells := _flag_cells(record, task):
                marks.update(_MARKS.get(as_written(cell, record.place).lower()) for cell in cells)
            elif "label" in record.cells:
                flags = tuple(_FLAGS.get(value.lower()) for value in _values(record, task))
                if None not in flags and len(set(flags)) < len(flags):  # no list of labels names one twice
                    return LabelForm(has_flags=True, blank_is_zero=False)
                lists.add(flags)
                has_class_names = bool(record.class_names)
    filled = lists - {()}
    width = len(task.label_names) or 2
    may_be_flags = not has_class_names and all(len(flags) == width and None not in flags for flags in filled)
    return LabelForm(
        has_flags=may_be_flags and (len(filled) > 1 or filled == {(True,)}),  # no other reading tells its texts apart
        blank_is_zero=True in marks and False not in marks,
        is_in_doubt=may_be_flags and len(lists) == 1 and bool(filled and task.label_names) and not task.is_resumed,
    )


def labels_of(record: Record, form: LabelForm, task: TaskSettings) -> list[str]:
    """Return the names of a record's labels, or raise `SkippedLabel`."""
    if cells := _flag_cells(record, task):
        labels = _flagged([as_written(cell, record.place) for cell in cells], record.place, form, task)
    elif "label" in record.cells:
        labels = _in_cell(record, form, task)
    else:
        missing = next(column.names[0] for role, column in flag_columns(task).items() if role not in record.cells)
        remedy = "Name a column of labels with label_field=, or one column for each label with label_names="
        raise fault(record.place, f"there is no column 'labels', and none for the label {missing!r}. {remedy}")
    for label in labels:
        check_skipped(label, task)
    return labels


def _flag_cells(record: Record, task: TaskSettings) -> list[Any]:
    """Return the cell of each label's own column, or none unless all have one."""
    cells = [cell for role, cell in record.cells.items() if role.startswith("label ")]
    return cells if len(cells) == len(task.label_names) else []


def _in_cell(record: Record, form: LabelForm, task: TaskSettings) -> list[str]:
    values = _values(record, task)
    shown = f"[{', '.join(values)}]"[:60]
    if form.has_flags and values:
        if len(values) == len(task.label_names):
            return _flagged(values, record.place, form, task)
        if task.label_names:
            reason = f"it has {shown}, where the file has a 0 or a 1 for each of the {len(task.label_names):,} labels"
        else:
            reason = f"its file has a 0 or a 1 for each label. Name those {len(values):,}, in order, with label_names="
        raise fault(record.place, f"{reason}. If its lists hold the labels that apply, set label_form=names")
    if form.is_in_doubt:
        remedy = "Set label_form=flags for a 0 or a 1 for each label, or label_form=names for the labels that apply"
        raise fault(record.place, f"every row has {shown}, which can be read in two ways. {remedy}")
    for value in values:
        _refuse_joined_names(value, record, task)
    return [label_name(value, record, task) for value in values]


def _values(record: Record, task: TaskSettings) -> list[str]:
    """Return the items of a record's list or delimited cell, as they are written; or raise `SkippedLabel`."""
    cell = record.cells["label"]
    if not isinstance(cell, list):
        text = as_written(cell, record.place)
        if not text:
            check_skipped("", task)
        if not text and not isinstance(cell, str | bytes):
            remedy = f"For a text to which no label applies, write []. {how_to_skip('')}"
            raise fault(record.place, f"its labels are missing. {remedy}")
        cell = _split(text, task.label_delimiter or ",", record.place)
    values = [as_written(value, record.place) for value in cell]
    for value in values:
        check_skipped(value, task)
    return values


def _flagged(flags: Sequence[str], place: str, form: LabelForm, task: TaskSettings) -> list[str]:
    """Return those of `label_names` whose flag is set."""
    for label, flag in zip(task.label_names, flags, strict=True):
        check_skipped(flag, task)
        if flag.lower() not in _MARKS and (flag or not form.blank_is_zero):
            remedy = "" if flag else "If an empty cell stands for 0, set label_form=flags. "
            remedy += how_to_skip(flag[:40])
            raise fault(place, f"it has {flag[:40]!r} for {label!r}, where 0 or 1 should be. {remedy}")
    return [label for label, flag in zip(task.label_names, flags, strict=True) if _MARKS.get(flag.lower())]


def _refuse_joined_names(value: str, record: Record, task: TaskSettings) -> None:
    """Where the labels have names, an unknown one may be several of them, or of their numbers."""
    names = names_for(record, task)
    if not names or value.isdecimal() or value in names:
        return
    for delimiter in dict.fromkeys([*re.findall(r"[\W_]", value.replace(" ", "")), " "]):
        parts = [part.strip() for part in value.split(delimiter) if part.strip()]
        if len(parts) > 1 and delimiter != "." and all(part in names or part.isdecimal() for part in parts):
            remedy = f"set label_delimiter={as_typed(delimiter)}"
            raise fault(record.place, f"its label {value[:60]!r} looks like several. If it is, {remedy}")


def as_typed(delimiter: str) -> str:
    return shlex.quote(delimiter.translate(str.maketrans(_ESCAPES)))


def _split(cell: str, delimiter: str, place: str) -> list[Any]:
    if delimiter == NO_DELIMITER:
        return [cell] if cell else []
    if (values := written_list(cell)) is not None:
        return values
    if cell[:1] + cell[-1:] in ("[]", "{}"):
        raise fault(place, f"its labels {cell[:60]!r} are not a list as JSON or Python writes one")
    for character, escape in _ESCAPES.items():
        delimiter = delimiter.replace(escape, character)
    parts = cell.splitlines() if delimiter in ("\n", "\r", "\r\n") else cell.split(delimiter)
    return [part for part in parts if part.strip()]


def written_list(cell: str) -> list[Any] | None:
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
