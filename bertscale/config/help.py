"""The list of settings in `--help`: the files of conf/ laid over each other, with their comments."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from bertscale.config.groups import choices, read_config_file

_KEY = re.compile(r"(?P<key>[\w\"]+):")


@dataclass
class _Entry:
    lines: list[str]  # the line of its key, with the comments above it and those that continue it
    children: dict[str, "_Entry"] = field(default_factory=dict)


def describe(command: str) -> str:
    """Return each setting once, with the value and the comment of the file that has the last word on it."""
    return "\n".join(_render(_entries_of(command)))


def _entries_of(name: str) -> dict[str, _Entry]:
    """The file's own keys are listed first, and each gets its value in the order of the defaults list."""
    file = read_config_file(name)
    own = _parse(file.body.splitlines())
    merged = _blanks(own)
    headings = {}
    for default in file.defaults:
        if default.name == "_self_":
            _merge(merged, own)
        elif default.choice is None:
            _merge(merged, _entries_of(str(Path(name).with_name(default.name))))
        elif not default.name.startswith("/"):  # a recipe's override of a group that is described elsewhere
            group = default.name
            option = f"{group}/{default.choice}"
            entries = _entries_of(option)
            _merge(merged, entries if read_config_file(option).is_global else {group: _Entry([], entries)})
            headings[group] = _Entry([f"{group}: {default.choice}  # one of: {', '.join(choices(group))}"])
    _merge(merged, headings)
    return merged


def _blanks(entries: dict[str, _Entry]) -> dict[str, _Entry]:
    return {key: _Entry([], _blanks(entry.children)) for key, entry in entries.items()}


def _merge(entries: dict[str, _Entry], later: dict[str, _Entry]) -> None:
    for key, entry in later.items():
        earlier = entries.setdefault(key, _Entry([]))
        is_bare_section = entry.lines == [f"{key}:"]
        if entry.lines and not (is_bare_section and earlier.lines):
            earlier.lines = entry.lines
        _merge(earlier.children, entry.children)


def _parse(lines: list[str]) -> dict[str, _Entry]:
    """Group the lines by their keys. conf/ indents by two spaces, and lines up a comment that goes on."""
    below: dict[str, list[str]] = {}
    entries: dict[str, _Entry] = {}
    comments: list[str] = []
    key = ""
    for line in filter(None, lines):
        if line.startswith("#"):
            comments.append(line)
        elif found := _KEY.match(line):
            key = found["key"]
            entries[key] = _Entry([*comments, line])
            below[key] = []
            comments = []
        elif line.startswith("   ") and line.lstrip().startswith("#") and not below[key]:
            entries[key].lines.append(line)
        else:
            below[key].append(line.removeprefix("  "))
    for key, entry in entries.items():
        entry.children = _parse(below[key])
    return entries


def _render(entries: dict[str, _Entry]) -> list[str]:
    lines = []
    for entry in entries.values():
        lines += [*entry.lines, *(f"  {line}" for line in _render(entry.children))]
    return lines
