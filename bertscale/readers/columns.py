"""Choosing columns by their names or numbers, in tables, JSON objects, Parquet and Arrow alike."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from bertscale.errors import UserError, did_you_mean

ID_NAMES = ("id", "idx", "index")
_OTHER_TEXT_NAMES = {"content", "contents", "body", "document", "article", "raw_content"}


@dataclass(frozen=True)
class Column:
    """A column that a caller wants."""

    names: Sequence[str]  # it is the first of these that a file has
    setting: str  # the one with which a user names another
    is_required: bool = True
    is_named_by_user: bool = False

    def matches(self, found: Sequence[str]) -> list[str]:
        for name in self.names:
            matches = _called(name, found)
            if matches:
                return matches
        return []

    @property
    def number(self) -> int | None:
        """The user gave this number, which counts from 1, in place of a name."""
        return column_number(self.names[0]) if self.is_named_by_user else None


def column_number(name: str | None) -> int | None:
    return int(name) if name and re.fullmatch(r"[1-9][0-9]{0,5}", name) else None


def choose_columns(found: Sequence[str], wanted: Mapping[str, Column], place: str) -> dict[str, str]:
    """Return the name of the column for each wanted role, and for "id" if there is one. None serves two roles."""
    chosen: dict[str, str] = {}
    roles = {**wanted, "id": Column(ID_NAMES, setting="", is_required=False)}
    for role, column in roles.items():
        free = [name for name in found if name not in chosen.values()]
        matches = column.matches(free) or [name for name in _at(column.number, found) if name in free]
        if len(matches) > 1 and role != "id":
            raise UserError(f"{place}: more than one column is called {matches[0]!r}.")
        if matches:
            chosen[role] = matches[0]
        elif column.is_required and {"data", "annotations"} <= set(found):
            raise UserError(f"{place}: this is Label Studio's full JSON. Export the project as JSON-MIN instead.")
        elif column.is_required:
            raise UserError(
                f"{place}: there is no column {column.names[0]!r}.{did_you_mean(column.names[0], free)} "
                f"The columns are: {listed(found)}. Name the right one with {column.setting}=, or give its number."
            )
    return chosen


def with_names_for_numbers(wanted: Mapping[str, Column], chosen: Mapping[str, str]) -> dict[str, Column]:
    """A number counts in a file's first record, since later JSON objects may have their fields in another order."""
    return {role: replace(column, names=[chosen[role]]) if column.number else column for role, column in wanted.items()}


def text_columns(found: Sequence[str], text_field: str | None) -> list[str]:
    """Return the columns whose names say that they hold a corpus's text."""
    if text_field:
        return _called(text_field, found)
    called_text = [name for name in found if _plain(name) == "text"]
    return called_text or [name for name in found if _plain(name) in _OTHER_TEXT_NAMES]


def choose_text_column(location: str, found: Sequence[str], with_strings: Sequence[str], text_field: str | None) -> str:
    """Return the column that was asked for, or else has a usual name, or else is the only one that holds strings."""
    matches: Sequence[str] = text_columns(found, text_field) or _at(column_number(text_field), found)
    if not matches and not text_field:
        matches = with_strings
    if len(matches) == 1 and found.count(matches[0]) == 1:
        return matches[0]
    if text_field and not matches:
        raise UserError(
            f"{location} has no column '{text_field}'.{did_you_mean(text_field, found)} It has: {listed(found)}."
        )
    raise UserError(
        f"Say which column of {location} holds the text, with text_field= and its name or number. "
        f"It has: {listed(found)}."
    )


def _at(number: int | None, found: Sequence[str]) -> list[str]:
    return list(found[number - 1 : number]) if number else []


def _called(name: str, found: Sequence[str]) -> list[str]:
    """An exact match goes before those in another letter case."""
    if name in found:
        return [column for column in found if column == name]
    return [column for column in found if _plain(column) == name.lower()]


def _plain(name: str) -> str:
    return name.strip().lower()


def listed(names: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:30])
