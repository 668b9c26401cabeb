"""Resolving `${...}` with OmegaConf. A literal value can be referred to, but is never itself resolved."""

import dataclasses
import functools
import operator
import os
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import InterpolationResolutionError, InterpolationToMissingValueError, OmegaConfBaseException

from bertscale.config.values import LIMITS, Setting, is_within_limits
from bertscale.errors import UserError

Place = tuple[str | int, ...]  # the keys and indices that lead to a value

MOST_INTERPOLATIONS = 500
_LONGEST_TEXT = 10_000
_REFERENCE = re.compile(r"\$\{[A-Za-z_][\w.-]*(:[^{}]*)?\}")  # unlike the ${5} of a price


def resolve(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """Return the settings with each interpolation replaced. One that waits for a missing value is left as it is."""
    count = 0
    for setting in settings.values():
        count += str(setting.value).count("${") if setting.is_interpolation else 0
        if count > MOST_INTERPOLATIONS:
            raise UserError(setting.blame(f"{setting.key} is over the limit of {MOST_INTERPOLATIONS} ${{...}} in all."))

    doubtful = {key: setting for key, setting in settings.items() if setting.may_be_text and setting.is_interpolation}
    settled = {**settings, **{key: dataclasses.replace(setting, is_literal=True) for key, setting in doubtful.items()}}
    if doubtful:
        _resolve(settled)  # so that another setting's mistake is not taken for theirs
    for key, setting in doubtful.items():
        try:
            _resolve(settled | {key: setting})
            settled[key] = setting
        except UserError as error:
            if _is_meant_as_reference(setting.value):
                raise UserError(f"{error}. If these very characters are meant, write \\${{ in place of ${{.") from error
    return _resolve(settled)


def _is_meant_as_reference(value: str | list[str]) -> bool:
    texts = value if isinstance(value, list) else [value]
    return any(_REFERENCE.search(text) and not os.path.lexists(text) for text in texts)


def _resolve(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    resolved = dict(settings)
    is_incomplete = any(setting.is_missing for setting in settings.values())
    config = _Config()
    for setting in settings.values():
        with _blaming(setting):
            config.add(setting)
    with _resolver("now", _now), _resolver(config.resolver_name, config.value_of):
        for key, setting in settings.items():
            if setting.is_interpolation:
                with _blaming(setting):
                    try:
                        resolved[key] = dataclasses.replace(setting, value=config.look_up(key), is_literal=True)
                    except InterpolationToMissingValueError:
                        if not is_incomplete:
                            raise
    return resolved


class _Config:
    """OmegaConf resolves a reference anew at each use, so that ten short lines can take for ever.

    So each text with an interpolation is replaced by a call of `value_of`, which remembers its result.
    """

    def __init__(self) -> None:
        self.resolver_name = f"value_{uuid.uuid4().hex}"  # another thread may be resolving too
        self._root = OmegaConf.create({}, flags={"allow_objects": True})
        self._texts: list[tuple[Place, str]] = []
        self._values: dict[int, Any] = {}
        self._plain: dict[int, tuple[Any, Any]] = {}  # by a container's id, which lasts since it is held here

    def add(self, setting: Setting) -> None:
        place = tuple(setting.key.split("."))
        parent: Any = self._root
        for section in place[:-1]:
            parent.setdefault(section, {})
            parent = parent[section]
        is_open = setting.is_interpolation
        parent[place[-1]] = self._with_calls(setting.value, place) if is_open else as_written(setting)

    def look_up(self, key: str) -> Any:
        return self._to_plain(self._at(tuple(key.split("."))))

    def value_of(self, number: int) -> Any:
        """Resolve a text in its own place, from which a relative reference starts."""
        if number not in self._values:
            place, text = self._texts[number]
            parent = self._at(place[:-1])
            parent[place[-1]] = text
            try:
                value = parent[place[-1]]
                if not is_within_limits(self._to_plain(value)):
                    raise InterpolationResolutionError(f"its value is over {LIMITS}")
            finally:
                parent[place[-1]] = self._call(number)
            self._values[number] = value
        return self._values[number]

    def _with_calls(self, value: Any, place: Place) -> Any:
        if isinstance(value, list):
            return [self._with_calls(item, (*place, index)) for index, item in enumerate(value)]
        if isinstance(value, dict):
            return {key: self._with_calls(item, (*place, key)) for key, item in value.items()}
        if not (isinstance(value, str) and "${" in value):
            return value
        if len(value) > _LONGEST_TEXT:
            raise InterpolationResolutionError(
                f"a text with ${{...}} is over the limit of {_LONGEST_TEXT:,} characters"
            )
        self._texts.append((place, value))
        return self._call(len(self._texts) - 1)

    def _call(self, number: int) -> str:
        return f"${{{self.resolver_name}:{number}}}"

    def _at(self, place: Place) -> Any:
        return functools.reduce(operator.getitem, place, self._root)

    def _to_plain(self, value: Any) -> Any:
        if not OmegaConf.is_config(value):
            return value
        if id(value) not in self._plain:
            if OmegaConf.is_list(value):
                self._plain[id(value)] = value, [self._to_plain(value[index]) for index in range(len(value))]
            else:
                self._plain[id(value)] = value, {key: self._to_plain(value[key]) for key in value}
        return self._plain[id(value)][1]


def as_written(setting: Setting) -> Any:
    """Return the value as a YAML file would have to spell it."""
    return _escape(setting.value) if setting.is_literal else setting.value


def _escape(value: Any) -> Any:
    if isinstance(value, list):
        return [_escape(item) for item in value]
    if isinstance(value, dict):
        return {key: _escape(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    if value == "???":  # OmegaConf has no escape for it
        return "${oc.select:_nothing_,'???'}"
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)


def _now(pattern: str) -> str:
    """This is Hydra's `${now:...}`."""
    return datetime.now().astimezone().strftime(pattern)


@contextmanager
def _resolver(name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Resolvers belong to the whole process, so this one is taken away again."""
    if OmegaConf.has_resolver(name):
        yield
        return
    OmegaConf.register_new_resolver(name, function)
    try:
        yield
    finally:
        OmegaConf.clear_resolver(name)


@contextmanager
def _blaming(setting: Setting) -> Iterator[None]:
    try:
        yield
    except (OmegaConfBaseException, RecursionError) as error:
        raise UserError(
            setting.blame(f"{setting.key}={str(setting.value)[:200]}: {str(error).splitlines()[0]}")
        ) from error
