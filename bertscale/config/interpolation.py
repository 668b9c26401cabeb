"""Resolving `${...}` with OmegaConf. A literal value can be referred to, but is never itself resolved."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import InterpolationToMissingValueError, OmegaConfBaseException

from bertscale.config.values import Setting, nest
from bertscale.errors import UserError


def resolve(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """Return the settings with each interpolation replaced. One that waits for a missing value is left as it is."""
    doubtful = {key: setting for key, setting in settings.items() if setting.may_be_text and setting.is_interpolation}
    settled = {**settings, **{key: dataclasses.replace(setting, is_literal=True) for key, setting in doubtful.items()}}
    for key, setting in doubtful.items():
        with suppress(UserError):
            _resolve(settled | {key: setting})
            settled[key] = setting
    return _resolve(settled)


def _resolve(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    written = nest({key: as_written(setting) for key, setting in settings.items()})
    resolved = dict(settings)
    is_incomplete = any(setting.is_missing for setting in settings.values())
    interpolations = {key: setting for key, setting in settings.items() if setting.is_interpolation}
    for setting in interpolations.values():
        with _blaming(setting):
            OmegaConf.create([setting.value])  # this checks its grammar
    config = OmegaConf.create(written, flags={"allow_objects": True})
    with _resolver_of_time():
        for key, setting in interpolations.items():
            with _blaming(setting):
                try:
                    resolved[key] = dataclasses.replace(setting, value=_look_up(config, key), is_literal=True)
                except InterpolationToMissingValueError:
                    if not is_incomplete:
                        raise
    return resolved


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


def _look_up(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = config[name]
    return OmegaConf.to_container(config, resolve=True) if OmegaConf.is_config(config) else config


@contextmanager
def _resolver_of_time() -> Iterator[None]:
    """Offer Hydra's `${now:...}`. Resolvers belong to the whole process, so it is taken away again."""
    if OmegaConf.has_resolver("now"):
        yield
        return
    OmegaConf.register_new_resolver("now", lambda pattern: datetime.now().astimezone().strftime(pattern))
    try:
        yield
    finally:
        OmegaConf.clear_resolver("now")


@contextmanager
def _blaming(setting: Setting) -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        raise UserError(setting.blame(f"{setting.key}={setting.value}: {str(error).splitlines()[0]}")) from error
