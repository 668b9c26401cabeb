"""From `key=value` words to a checked, frozen dataclass. No Hydra object leaves this file.

Hydra chooses the config groups. Values are read by the type that the schema gives them, not by Hydra's override
grammar, which trips on paths with spaces, commas, `=` or brackets, and takes `1e5` for a float.
"""

import dataclasses
import functools
import os
import re
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import hydra
import pydantic
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bertscale.config.groups import CONF, choices, groups_of
from bertscale.errors import UserError, did_you_mean

Schema = TypeVar("Schema")

# These read command-line words, which are not YAML: a path in a list may hold `: `, `#` or `*` without quotes.
_LIST_ITEM = re.compile(r"""\s*"[^"]*"|\s*'[^']*'|[^,]+""")
_QUOTED = re.compile(r"""(["'])(?P<text>(?:(?!\1).)*)\1""")
_SCIENTIFIC_NOTATION = re.compile(r"[\d.]+e\+?\d{1,2}", re.IGNORECASE)


def compose(
    schema: type[Schema], command: str, overrides: Sequence[str] = (), settings: Mapping[str, Any] | None = None
) -> Schema:
    """Start from conf/`command`.yaml, then apply `overrides` as typed on a command line, then Python `settings`."""
    given = [*map(_split, overrides), *_flatten(settings or {})]
    groups = groups_of(command)
    chosen = {}
    for key, value in given:
        if key in groups:
            if value not in choices(key):
                raise UserError(f"{key}={value} is not known. Choose one of: {', '.join(choices(key))}.")
            chosen[key] = value
    defaults = _defaults(command, *(f"{group}={choice}" for group, choice in chosen.items()))
    config = OmegaConf.create(defaults)
    try:
        for key, value in given:
            if key in groups:
                continue
            annotation = _type_of(schema, key)
            if annotation is None:
                known = [*dict(_flatten(defaults)), *groups]
                raise UserError(f"'{key}' is not a setting of `bertscale {command}`.{_suggestion(key, known)}")
            OmegaConf.update(config, key, _parse_value(value, annotation), merge=False)
        for key in OmegaConf.missing_keys(config):  # a recipe may ask for shards, which `plan` can do without
            if type(None) in _union_members(_type_of(schema, key)):
                OmegaConf.update(config, key, None)
        if missing := sorted(OmegaConf.missing_keys(config)):
            wanted = " and ".join(f"{key}=" for key in missing)
            raise UserError(f"`bertscale {command}` needs {wanted}. See `bertscale {command} --help`.")
        return pydantic.TypeAdapter(schema).validate_python(_to_dict(config, resolve=True))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    except pydantic.ValidationError as error:
        raise UserError(_explain(error)) from error


def as_typed(overrides: Sequence[str], settings: Mapping[str, Any]) -> list[str]:
    """Return the words of a command line that would set the same."""
    return [*overrides, *(f"{key}={'null' if value is None else value}" for key, value in _flatten(settings))]


@functools.cache
def _defaults(command: str, *chosen: str) -> dict[str, Any]:
    with hydra.initialize_config_dir(str(CONF), version_base=None):
        return _to_dict(hydra.compose(command, list(chosen)), resolve=False)


def _to_dict(config: Any, resolve: bool) -> dict[str, Any]:
    return typing.cast(dict[str, Any], OmegaConf.to_container(config, resolve=resolve))


def _split(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if key.startswith("--"):
        raise UserError(f"Settings have no dashes in front: write {key.lstrip('-')}={value or 'VALUE'}.")
    if not equals:
        raise UserError(f"'{override}' is not of the form key=value. Put a value that holds spaces in quotes.")
    return key.lstrip("+"), value


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _suggestion(key: str, known: list[str]) -> str:
    """Offer the nearest setting. A right name in the wrong section (`lr`, `train.lr`) is nearer than any respelling."""
    same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    inside = [name for name in known if name.startswith(f"{key}.")]
    candidates = same_leaf or inside
    return f" Did you mean '{candidates[0]}'?" if candidates else did_you_mean(key, known)


def _union_members(annotation: Any) -> list[Any]:
    """List the types that an annotation allows: `Count | None` gives [int, NoneType]."""
    origin = typing.get_origin(annotation)
    if origin is typing.Annotated:
        return _union_members(typing.get_args(annotation)[0])
    if origin in (typing.Union, types.UnionType):
        return [member for part in typing.get_args(annotation) for member in _union_members(part)]
    return [annotation]


def _item_type(members: list[Any]) -> Any:
    """Return the type of the items, if one of these types is a list or a tuple, and otherwise None."""
    for member in members:
        if typing.get_origin(member) in (list, tuple):
            return typing.get_args(member)[0]
    return None


def _type_of(schema: Any, key: str) -> Any:
    """Return the type of the single value at a dotted key, or None if the schema has none there."""
    annotation = schema
    for name in key.split("."):
        if dataclasses.is_dataclass(annotation):
            annotation = typing.get_type_hints(annotation).get(name)
        elif typing.get_origin(annotation) is dict:
            annotation = typing.get_args(annotation)[1]
        elif annotation is not Any:
            return None
    return None if dataclasses.is_dataclass(annotation) else annotation


def _parse_value(value: Any, annotation: Any) -> Any:
    """Undo what a command line does to a value. Pydantic then turns text into numbers and booleans."""
    members = _union_members(annotation)
    item_type = _item_type(members)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, list | tuple):
        return [_parse_value(item, item_type or Any) for item in value]
    if not isinstance(value, str):
        return value
    if value == "null" and type(None) in members:
        return None
    if item_type is not None:
        return [_parse_value(item, item_type) for item in _split_list(value)]
    if Any in members or any(typing.get_origin(member) is dict for member in members):
        return _parse_yaml(value)
    if quoted := _QUOTED.fullmatch(value):
        return quoted["text"]
    if int in members and _SCIENTIFIC_NOTATION.fullmatch(value):
        return float(value)
    return os.path.expanduser(value) if value.startswith("~/") else value  # noqa: PTH111 (Path would tidy a glob)


def _split_list(text: str) -> list[str]:
    """Split `[a,b]` into its items. Anything else is one item, and so is the name of a file that exists."""
    if text.startswith("[") and text.endswith("]") and not os.path.lexists(text):
        return [item.strip() for item in _LIST_ITEM.findall(text[1:-1])]
    return [text]


def _parse_yaml(text: str) -> Any:
    """Read a value whose type the schema leaves open. What is not YAML stays text."""
    try:
        return _to_dict(OmegaConf.create(f"value: {text}"), resolve=False)["value"]
    except yaml.YAMLError:
        return text


def _explain(error: pydantic.ValidationError) -> str:
    """Say in one line what is wrong with the first setting that Pydantic refused."""
    first = error.errors()[0]
    # Past the field names, a location holds list indices and the branches of a union.
    key = ".".join(part for part in first["loc"] if isinstance(part, str) and re.fullmatch(r"[a-z_0-9]+", part))
    if first["type"] == "missing":
        return f"{key}= is needed too."
    return f"{key}={first['input']}: {first['msg'].replace('Input', 'it')}."
