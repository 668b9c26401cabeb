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


def compose(
    schema: type[Schema], command: str, overrides: Sequence[str] = (), settings: Mapping[str, Any] | None = None
) -> Schema:
    """The defaults in conf/`command`.yaml, then `overrides` as typed on a command line, then Python `settings`."""
    given = [*map(_split, overrides), *_flatten(settings or {})]
    groups = groups_of(command)
    for key, value in given:
        if key in groups and value not in choices(key):
            raise UserError(f"{key}={value} is not known. Choose one of: {', '.join(choices(key))}.")
    defaults = _defaults(command, *(f"{key}={value}" for key, value in dict(given).items() if key in groups))
    config, known = OmegaConf.create(defaults), [*dict(_flatten(defaults)), *groups]
    try:
        for key, value in given:
            if key not in groups:
                kind = _type_of(schema, key)
                if kind is None:
                    raise UserError(f"'{key}' is not a setting of `bertscale {command}`.{_nearest(key, known)}")
                OmegaConf.update(config, key, _read(value, kind), merge=False)
        for key in OmegaConf.missing_keys(config):  # a recipe may ask for shards, which `plan` can do without
            if type(None) in _alternatives(_type_of(schema, key)):
                OmegaConf.update(config, key, None)
        if missing := sorted(OmegaConf.missing_keys(config)):
            wanted = " and ".join(f"{key}=" for key in missing)
            raise UserError(f"`bertscale {command}` needs {wanted}. See `bertscale {command} --help`.")
        return pydantic.TypeAdapter(schema).validate_python(_plain(config, resolve=True))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}") from error
    except pydantic.ValidationError as error:
        raise UserError(_explain(error)) from error


def as_typed(overrides: Sequence[str], settings: Mapping[str, Any]) -> list[str]:
    """The words of a command line that would set the same."""
    return [*overrides, *(f"{key}={'null' if value is None else value}" for key, value in _flatten(settings))]


@functools.cache
def _defaults(command: str, *chosen: str) -> dict[str, Any]:
    with hydra.initialize_config_dir(str(CONF), version_base=None):
        return _plain(hydra.compose(command, list(chosen)), resolve=False)


def _plain(config: Any, resolve: bool) -> dict[str, Any]:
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


def _nearest(key: str, known: list[str]) -> str:
    """A right name in the wrong section (`lr`, `train.lr`) is nearer than any respelling."""
    same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    inside = [name for name in known if name.startswith(f"{key}.")]
    candidates = same_leaf or inside
    return f" Did you mean '{candidates[0]}'?" if candidates else did_you_mean(key, known)


def _alternatives(kind: Any) -> list[Any]:
    """`Count | None` as [int, NoneType]."""
    if typing.get_origin(kind) is typing.Annotated:
        return _alternatives(typing.get_args(kind)[0])
    if typing.get_origin(kind) in (typing.Union, types.UnionType):
        return [alternative for part in typing.get_args(kind) for alternative in _alternatives(part)]
    return [kind]


def _type_of(kind: Any, key: str) -> Any:
    """The type of the single value at a dotted key; None if the schema has none there."""
    for name in key.split("."):
        if dataclasses.is_dataclass(kind):
            kind = typing.get_type_hints(kind).get(name)
        elif typing.get_origin(kind) is dict:
            kind = typing.get_args(kind)[1]
        elif kind is not Any:
            return None
    return None if dataclasses.is_dataclass(kind) else kind


def _read(value: Any, kind: Any) -> Any:
    """Undo what a command line does to a value. Pydantic then turns text into numbers and booleans."""
    kinds = _alternatives(kind)
    items = next((typing.get_args(k)[0] for k in kinds if typing.get_origin(k) in (list, tuple)), None)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, list | tuple):
        return [_read(item, items or Any) for item in value]
    if not isinstance(value, str):
        return value
    if value == "null" and type(None) in kinds:
        return None
    if items is not None:
        if value.startswith("[") and value.endswith("]") and not os.path.lexists(value):
            return [_read(item.strip(), items) for item in re.findall(r"""\s*"[^"]*"|\s*'[^']*'|[^,]+""", value[1:-1])]
        return [_read(value, items)]
    if Any in kinds or any(typing.get_origin(k) is dict for k in kinds):
        try:
            return _plain(OmegaConf.create(f"value: {value}"), resolve=False)["value"]
        except yaml.YAMLError:
            return value
    if quoted := re.fullmatch(r"""(["'])((?:(?!\1).)*)\1""", value):
        return quoted[2]
    if int in kinds and re.fullmatch(r"[\d.]+e\+?\d{1,2}", value, re.IGNORECASE):
        return float(value)
    return os.path.expanduser(value) if value.startswith("~/") else value  # noqa: PTH111 (Path would tidy a glob)


def _explain(error: pydantic.ValidationError) -> str:
    first = error.errors()[0]
    # Past the field names, a location holds list indices and the branches of a union.
    key = ".".join(part for part in first["loc"] if isinstance(part, str) and re.fullmatch(r"[a-z_0-9]+", part))
    if first["type"] == "missing":
        return f"{key}= is needed too."
    return f"{key}={first['input']}: {first['msg'].replace('Input', 'it')}."
