"""Reading a value from a command line, from Python or from YAML, by the type that the schema gives it.

Hydra's own grammar trips on paths with spaces, commas, `=` or brackets, and YAML takes `no` for false and `007` for a
number. So a value stays a string here, and Pydantic turns it into a number or a boolean where the schema wants one.
"""

import ast
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from yaml.constructor import SafeConstructor

from bertscale.config.arguments import Word
from bertscale.config.schema import ValueType, type_of
from bertscale.config.types import TextKind
from bertscale.errors import UserError

MISSING = "???"

# These read command-line words, which are not YAML: a path in a list may hold `: `, `#` or `*` without quotes.
_LIST_ITEM = re.compile(r"""\s*"[^"]*"|\s*'[^']*'|[^,]+""")
_QUOTED = re.compile(r"""(["'])(?P<text>(?:(?!\1).)*)\1""")
_SCIENTIFIC_NOTATION = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)e[-+]?\d{1,2}", re.IGNORECASE)
_RESOLVER = re.compile(r"\$\{[^{}]*:")  # as in ${oc.env:HOME}
_YAML_NULL = "tag:yaml.org,2002:null"
_YAML_DATE = "tag:yaml.org,2002:timestamp"
_DEEPEST_KEY = 16
# The limits of a YAML file, with its aliases written out, and of the value of an interpolation.
MOST_CHARACTERS = 1_000_000
MOST_VALUES = 50_000
LIMITS = f"the limit of {MOST_VALUES:,} values and {MOST_CHARACTERS:,} characters"
_UNTYPED = ValueType(Any)


@dataclass(frozen=True)
class Setting:
    key: str
    value: Any
    is_literal: bool = True  # otherwise `${...}` in it is an interpolation, and `???` asks for a value
    place: str | None = None  # the line of a user's file that holds it
    may_be_text: bool = False  # if it cannot be interpolated, it is taken as it is
    shipped_in: str | None = None  # the file of conf/ that holds it, such as "model/base"

    @property
    def is_missing(self) -> bool:
        return not self.is_literal and self.value == MISSING

    @property
    def is_interpolation(self) -> bool:
        return not self.is_literal and "${" in str(self.value)

    def blame(self, message: str) -> str:
        return f"{self.place}: {message}" if self.place else message


class _LimitedLoader(yaml.SafeLoader):
    """A few hundred bytes of aliases can stand for gigabytes. This counts each as what it stands for, as it reads."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._values = self._characters = 0
        self._sizes: dict[int, tuple[int, int]] = {}  # of each finished node

    def compose_node(self, parent: Any, index: Any) -> Any:
        values, characters = self._values, self._characters
        event: Any = self.peek_event()
        mark = event.start_mark
        node = super().compose_node(parent, index)
        if not isinstance(event, yaml.AliasEvent):
            more_values, more_characters = 1, len(getattr(event, "value", ""))
        elif id(node) in self._sizes:
            more_values, more_characters = self._sizes[id(node)]
        else:
            raise yaml.MarkedYAMLError(problem=f"*{event.anchor} is nested in itself", problem_mark=mark)
        self._values += more_values
        self._characters += more_characters
        self._sizes.setdefault(id(node), (self._values - values, self._characters - characters))
        if self._values > MOST_VALUES or self._characters > MOST_CHARACTERS:
            problem = f"with its aliases written out, it is over {LIMITS}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
        return node


def read_yaml(path: Path) -> tuple[str, yaml.Node | None]:
    """Return the text of a user's file, and its root."""
    with path.open(encoding="utf-8-sig") as file:
        text = file.read(MOST_CHARACTERS + 1)
    if len(text) > MOST_CHARACTERS:
        raise UserError(f"{path} is over the limit of {MOST_CHARACTERS:,} characters for a file of settings.")
    return text, yaml.compose(text, _LimitedLoader)


def is_within_limits(value: object) -> bool:
    pending = [value]
    count = characters = 0
    while pending:
        item = pending.pop()
        if isinstance(item, Mapping | list):
            pending += item.values() if isinstance(item, Mapping) else item
        count += 1
        characters += len(item) if isinstance(item, str) else 0
        if count > MOST_VALUES or characters > MOST_CHARACTERS:
            return False
    return True


def overlay(settings: Iterable[Setting]) -> dict[str, Setting]:
    """Let each setting replace what came before at, above or below its key. As in Hydra, `???` replaces nothing."""
    merged: dict[str, Setting] = {}
    sections: set[str] = set()
    for setting in settings:
        if setting.is_missing and setting.key in merged:
            continue
        if setting.key in sections:
            merged = {key: kept for key, kept in merged.items() if not key.startswith(f"{setting.key}.")}
        section = setting.key
        while section := section.rpartition(".")[0]:
            sections.add(section)
            merged.pop(section, None)
        merged[setting.key] = setting
    return merged


def overlaps(key: str, others: Iterable[str]) -> bool:
    """Say whether a key is one of the others, lies in one of them, or holds one."""
    return any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in others)


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node = nested
        for section in sections:
            node = node.setdefault(section, {})
        node[name] = value
    return nested


def from_word(schema: type, word: Word) -> list[Setting]:
    """Read a word of a command line."""
    kind = type_of(schema, word.key)
    if kind is not None and TextKind.PROSE in kind.members:
        return [Setting(word.key, word.text)]
    if word.prefix == "--" and (settings := _from_python_literal(schema, word, kind)):
        return settings
    if kind is None or kind.is_section:
        return [Setting(word.key, word.text)]
    if kind.has_open_keys or kind.is_untyped:
        return _from_yaml_word(schema, word)
    is_literal = kind.is_text and not _may_interpolate(word.text, kind)
    return [Setting(word.key, _parse_text(word.text, kind), is_literal, may_be_text=kind.is_text)]


def _may_interpolate(text: str, kind: ValueType) -> bool:
    """A typed path or name may refer to other settings, and only a path may read the environment too."""
    is_name = TextKind.NAME in (kind.item or kind).members
    return "${" in text and not (is_name and _RESOLVER.search(text))


def from_python(schema: type, key: str, value: Any) -> list[Setting]:
    """Take a value as it is. Only a string that stands for something else, such as a number, is read as a word is."""
    kind = type_of(schema, key) or _UNTYPED
    if isinstance(value, str) and str not in kind.members and not kind.is_untyped:
        is_one_item = kind.is_text and not _is_list(value)
        if not is_one_item:
            return from_word(schema, Word("", key, value))
    return [Setting(key, _plain(value))]


def from_yaml(schema: type, key: str, node: yaml.Node, file: str | None, is_literal: bool) -> Iterator[Setting]:
    """Yield the settings in a node. `key` is "" for a whole file at the top level."""
    kind = type_of(schema, key)
    place = f"{file}, line {node.start_mark.line + 1}" if file else None
    if not isinstance(node, yaml.MappingNode):
        is_empty_section = node.tag == _YAML_NULL and kind is not None and (kind.is_section or kind.has_open_keys)
        if not is_empty_section:
            yield Setting(key, _construct(node, kind or _UNTYPED), is_literal, place)
        return
    if key.count(".") > _DEEPEST_KEY:
        raise UserError(f"{place}: {key.partition('.')[0]} is nested too deeply.")
    if key and not (kind and kind.is_section) and (not node.value or (is_literal and kind and kind.has_open_keys)):
        yield Setting(key, {}, is_literal, place)  # it empties the section, so that a saved run gains no entry
    for name, child in entries(node).items():
        yield from from_yaml(schema, f"{key}.{name}" if key else name, child, file, is_literal)


def entries(node: yaml.MappingNode) -> dict[str, yaml.Node]:
    """Return a mapping's nodes by name, with those that `<<` brings in."""
    found: dict[str, yaml.Node] = {}
    for name, child in node.value:
        if not isinstance(name, yaml.ScalarNode):
            raise yaml.MarkedYAMLError(problem="a key must be a name", problem_mark=name.start_mark)
        if name.value in found:
            raise yaml.MarkedYAMLError(problem=f"{name.value} is set twice", problem_mark=name.start_mark)
        found[name.value] = child
    if "<<" not in found:
        return found
    merged = yaml.MappingNode(node.tag, list(node.value))
    SafeConstructor().flatten_mapping(merged)
    return {name.value: child for name, child in merged.value}


def fit(value: Any, kind: ValueType) -> Any:
    """Make the conversions that Pydantic does not: of `1e5` to a count, of `~/` to a path and of one item to a list."""
    if kind.item is not None and isinstance(value, list):
        return [fit(item, kind.item) for item in value]
    if kind.item is not None and isinstance(value, str) and str not in kind.members:
        return [fit(value, kind.item)]
    if not isinstance(value, str):
        return value
    if int in kind.members and _SCIENTIFIC_NOTATION.fullmatch(value):
        return float(value)
    may_be_path = str in kind.members and TextKind.NAME not in kind.members and TextKind.PROSE not in kind.members
    if may_be_path and value.startswith("~/"):
        return os.path.expanduser(value)  # noqa: PTH111 (Path would tidy a glob)
    return value


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes):
        return [_plain(item) for item in value]
    return value


def _from_python_literal(schema: type, word: Word, kind: ValueType | None) -> list[Setting]:
    """`wandb agent` writes None, a list or a group of parameters as Python prints it. Return [] for anything else."""
    takes_several = kind is not None and str not in kind.members and word.text.startswith(("[", "{"))
    if word.text != "None" and not takes_several:
        return []
    try:
        value = ast.literal_eval(word.text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return []
    return [setting for key, item in flatten({word.key: value}) for setting in from_python(schema, key, item)]


def _from_yaml_word(schema: type, word: Word) -> list[Setting]:
    """Read a value whose shape is left open. It replaces what the key held. What is not YAML stays text."""
    try:
        node = yaml.compose(word.text, _LimitedLoader)
        settings = list(from_yaml(schema, word.key, node, None, is_literal=False)) if node else []
    except (yaml.YAMLError, ValueError, RecursionError):
        settings = []
    if not settings:
        return [Setting(word.key, word.text)]
    emptied = [Setting(word.key, {})] if isinstance(node, yaml.MappingNode) else []
    return emptied + [Setting(s.key, s.value, (type_of(schema, s.key) or _UNTYPED).is_text) for s in settings]


def _parse_text(text: str, kind: ValueType) -> Any:
    if kind.is_optional and (text == "null" or (text == "None" and not kind.is_text)):
        return None
    if kind.item is not None and _is_list(text):
        return [_parse_text(item.strip(), kind.item) for item in _LIST_ITEM.findall(text[1:-1])]
    quoted = _QUOTED.fullmatch(text)
    return quoted["text"] if quoted else text


def _is_list(text: str) -> bool:
    """`[a,b]` is a list, unless a file has that name."""
    return text.startswith("[") and text.endswith("]") and not os.path.lexists(text)


def _construct(node: yaml.Node, kind: ValueType) -> Any:
    if isinstance(node, yaml.SequenceNode) and kind.item is not None:
        return [_construct(item, kind.item) for item in node.value]
    if isinstance(node, yaml.ScalarNode) and node.tag != _YAML_NULL:
        if not kind.is_untyped:
            return node.value
        if node.style is None and _SCIENTIFIC_NOTATION.fullmatch(node.value):
            return float(node.value)
    return construct(node)


def construct(node: yaml.Node) -> Any:
    """No setting is a date, so one stays text."""
    constructor: Any = SafeConstructor()
    constructor.yaml_constructors = constructor.yaml_constructors | {_YAML_DATE: SafeConstructor.construct_yaml_str}
    try:
        return constructor.construct_object(node, deep=True)
    except (KeyError, IndexError) as error:  # as from `!!bool maybe`
        raise yaml.MarkedYAMLError(problem="a value does not fit its tag", problem_mark=node.start_mark) from error
