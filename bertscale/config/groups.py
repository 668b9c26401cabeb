"""The config groups and defaults that conf/ offers. They are read without Hydra, so that `--help` is instant."""

import functools
from dataclasses import dataclass
from pathlib import Path

import yaml

import bertscale.conf

CONF = Path(bertscale.conf.__file__).resolve().parent


@dataclass(frozen=True)
class Default:
    """An entry of Hydra's defaults list is a group with its choice, or the name of a file to include."""

    name: str
    choice: str | None = None


@dataclass(frozen=True)
class ConfigFile:
    defaults: list[Default]
    body: str  # the file as written, comments included, without what only Hydra reads
    is_global: bool  # an option whose keys go to the top level, not under its group


def groups_of(command: str) -> dict[str, str]:
    """Return each config group of a command, with its default choice."""
    groups: dict[str, str] = {}
    for default in read_config_file(command).defaults:
        if default.choice is not None:
            groups[default.name] = default.choice
        elif default.name != "_self_":
            groups |= groups_of(default.name)
    return groups


def choices(group: str) -> list[str]:
    return sorted(path.stem for path in (CONF / group).glob("[!_]*.yaml"))


def read_config_file(name: str) -> ConfigFile:
    return _parse_config_file((CONF / f"{name}.yaml").read_text(encoding="utf-8"))


@functools.cache
def _parse_config_file(text: str) -> ConfigFile:
    """Parse a file into nodes, whose line numbers let the defaults list be cut out without losing any comment."""
    lines = text.split("\n")
    root = yaml.compose(text, yaml.SafeLoader)
    defaults = [Default("_self_")]
    for key, value in root.value if root else []:
        if key.value == "defaults":
            defaults = [_parse_default(entry) for entry in value.value]
            end = _last_line(value) + 1
            while end < len(lines) and not lines[end]:
                end += 1
            del lines[key.start_mark.line : end]
    body = "\n".join(line for line in lines if not line.startswith("# @package "))
    return ConfigFile(defaults, body.strip(), is_global="# @package _global_" in lines)


def _parse_default(entry: yaml.Node) -> Default:
    if isinstance(entry, yaml.ScalarNode):
        return Default(entry.value)
    group, choice = entry.value[0]
    return Default(group.value.removeprefix("override "), choice.value)


def _last_line(node: yaml.Node) -> int:
    """Find a node's last line. The end mark of an indented list or mapping lies past the comments that follow it."""
    if isinstance(node, yaml.SequenceNode) and not node.flow_style:
        return _last_line(node.value[-1])
    if isinstance(node, yaml.MappingNode) and not node.flow_style:
        _, last_value = node.value[-1]
        return _last_line(last_value)
    return node.end_mark.line
