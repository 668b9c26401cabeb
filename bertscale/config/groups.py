"""The config groups and defaults that conf/ offers. They are read without Hydra, so that `--help` is instant."""

import textwrap
from dataclasses import dataclass
from pathlib import Path

import yaml

import bertscale.conf

CONF = Path(bertscale.conf.__file__).resolve().parent


@dataclass(frozen=True)
class _Default:
    """An entry of Hydra's defaults list is a group with its choice, or the name of a file to include."""

    name: str
    choice: str | None = None


@dataclass(frozen=True)
class _ConfigFile:
    defaults: list[_Default]
    body: str  # the file as written, comments included, without what only Hydra reads


def groups_of(command: str) -> dict[str, str]:
    """Return each config group of a command, with its default choice."""
    groups: dict[str, str] = {}
    for default in _read(command).defaults:
        if default.choice is None:
            groups |= groups_of(default.name)
        else:
            groups[default.name] = default.choice
    return groups


def choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("[!_]*.yaml"))


def describe(name: str) -> str:
    """Return a config file as written, comments included, followed by the files that it draws on."""
    file = _read(name)
    sections = [file.body]
    for default in file.defaults:
        if default.choice is None:
            sections.append(describe(str(Path(name).with_name(default.name))))
        elif not default.name.startswith("/"):  # a recipe's override of a group that is described elsewhere
            sections.append(_describe_group(default.name, default.choice))
    return "\n".join(section for section in sections if section)


def _describe_group(group: str, choice: str) -> str:
    heading = f"{group}: {choice}  # one of: {', '.join(choices(group))}"
    settings = "" if choice == "???" else describe(f"{group}/{choice}")
    return f"{heading}\n{textwrap.indent(settings, '  ')}".strip()


def _read(name: str) -> _ConfigFile:
    """Parse a file into nodes, whose line numbers let the defaults list be cut out without losing any comment."""
    text = (CONF / f"{name}.yaml").read_text(encoding="utf-8")
    lines = text.split("\n")
    root = yaml.compose(text, yaml.SafeLoader)
    defaults = []
    for key, value in root.value if root else []:
        if key.value == "defaults":
            defaults = [_parse_default(entry) for entry in value.value if entry.value != "_self_"]
            end = _last_line(value) + 1
            while end < len(lines) and not lines[end]:
                end += 1
            del lines[key.start_mark.line : end]
    body = "\n".join(line for line in lines if not line.startswith("# @package "))
    return _ConfigFile(defaults, body.strip())


def _parse_default(entry: yaml.Node) -> _Default:
    if isinstance(entry, yaml.ScalarNode):
        return _Default(entry.value)
    group, choice = entry.value[0]
    return _Default(group.value.removeprefix("override "), choice.value)


def _last_line(node: yaml.Node) -> int:
    """Find a node's last line. The end mark of an indented list or mapping lies past the comments that follow it."""
    if isinstance(node, yaml.SequenceNode) and not node.flow_style:
        return _last_line(node.value[-1])
    if isinstance(node, yaml.MappingNode) and not node.flow_style:
        _, last_value = node.value[-1]
        return _last_line(last_value)
    return node.end_mark.line
