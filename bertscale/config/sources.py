"""The YAML files behind a command: those in conf/ and the user's own, in the order of Hydra's defaults list.

Hydra is asked for that list directly. Its public `compose` needs the process's one `GlobalHydra`, and reads its
`ConfigStore` and plugins, all of which may be those of a program that calls `bertscale.api`.
"""

import functools
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
from hydra._internal.defaults_list import create_defaults_list
from hydra.core.default_element import ResultDefault
from hydra.core.object_type import ObjectType
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from bertscale.config.arguments import Word
from bertscale.config.groups import CONF, groups_of
from bertscale.config.schema import type_of
from bertscale.config.values import Setting, construct, entries, from_yaml, overlaps, overlay, read_yaml
from bertscale.errors import UserError, check_format_version

FORMAT_VERSION = 1  # of the config.yaml in a run folder

# Hydra knows a config by its name. These two stand for the command with the user's file, and for that file.
_ROOT = "_root_"
_OWN_FILE = "_own_file_"
_MOST_INCLUDES = 200
_OPTION_NAME = re.compile(r"[\w.+-]+(/[\w.+-]+)*")


@dataclass(frozen=True)
class _File:
    path: Path
    package: str | None  # as its `# @package` line says
    defaults: list[Any]
    body: dict[str, yaml.Node]
    is_saved_run: bool

    @property
    def is_shipped(self) -> bool:
        return self.path.is_relative_to(CONF)


@dataclass(frozen=True)
class _Layer:
    """A layer is one entry of the final defaults list."""

    name: str
    settings: list[Setting]
    is_preset: bool  # a file of conf/, or an option in one of the command's groups


class Sources(ConfigSource):
    """This is where Hydra looks for a command's files. `file` is the user's own, which goes on top of the defaults."""

    def __init__(self, schema: type, command: str, config_dirs: Sequence[Path], file: Path | None) -> None:
        super().__init__(provider="bertscale", path=f"file://{CONF}")
        self.groups = groups_of(command)
        self._schema = schema
        self._command = command
        self._config_dirs = config_dirs
        self._file = file
        self._folders = [CONF, *config_dirs, *([file.parent] if file else [])]
        self._read_files: dict[str, _File] = {}
        self._loads = 0

    def is_choice(self, key: str, value: object) -> bool:
        """Say whether `key=value` picks an option of a group, rather than setting a value."""
        if key in self.groups:
            return True
        group = key.partition("@")[0]
        if not _OPTION_NAME.fullmatch(group):
            return False
        if type_of(self._schema, key) is None:
            return any((folder / group).is_dir() for folder in self._folders[1:])
        return any(os.path.isfile(folder / f"{group}/{value}.yaml") for folder in self._config_dirs)  # noqa: PTH113

    def options(self, group: str) -> Sequence[str]:
        return sorted({path.stem for folder in self._folders for path in (folder / group).glob("[!_]*.yaml")})

    def has_defaults_list(self) -> bool:
        return "defaults" in self._read(_OWN_FILE).body

    def settings(self, choices: Sequence[Word], choices_win: bool) -> Sequence[Setting]:
        """Return the settings of all files, each later one to be laid over the earlier ones.

        In Hydra's order, a value in the user's file wins over a group that is chosen on the command line. A saved run
        has every value, so `model=mini` would do nothing. With `choices_win`, the file yields what the choices set.
        """
        layers = self._layers(choices, skip_missing=False)
        yielded = self._keys_set_by(choices, layers) if choices_win and choices else []
        appended = tuple(f"{choice.key}/" for choice in choices)
        settings = []
        for layer in layers:
            may_yield = not layer.is_preset and not layer.name.startswith(appended)
            for setting in layer.settings:
                if not (may_yield and overlaps(setting.key, yielded)):
                    settings.append(setting)
        return settings

    def _keys_set_by(self, choices: Sequence[Word], layers: Sequence[_Layer]) -> Sequence[str]:
        """Return the keys that the chosen options set, and those that the options which they replace had set."""
        before = _origins(self._layers([], skip_missing=True))
        chosen = {f"{choice.key}/{choice.text}" for choice in choices}
        return [key for key, name in _origins(layers).items() if name in chosen or name != before.get(key)]

    def _layers(self, choices: Sequence[Word], skip_missing: bool) -> Sequence[_Layer]:
        self._loads = 0
        repository = ConfigRepository(ConfigSearchPathImpl())
        repository.sources = [self]
        try:
            overrides = OverridesParser.create().parse_overrides([self._override(choice) for choice in choices])
            found = create_defaults_list(repository, _ROOT, overrides, prepend_hydra=False, skip_missing=skip_missing)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            raise UserError(self._explain(error)) from error
        except RecursionError:
            problem = f"include each other, or are over the limit of {_MOST_INCLUDES} entries in all"
            raise UserError(f"The defaults lists of {self._own_files()} {problem}.") from None
        return [self._layer(default) for default in found.defaults if default.config_path != _ROOT]

    def _override(self, choice: Word) -> str:
        group = choice.key.partition("@")[0]
        if not _OPTION_NAME.fullmatch(choice.text) or not self.is_config(f"{group}/{choice.text}"):
            raise UserError(
                f"{choice.key}={choice.text} is not known. Choose one of: {', '.join(self.options(group))}."
            )
        appends = choice.prefix.startswith("+") and choice.key not in self.groups
        return f"{'+' if appends else ''}{choice.key}='{choice.text}'"

    def _layer(self, default: ResultDefault) -> _Layer:
        name = str(default.config_path)
        file = self._read(name)
        group, _, option = name.partition("/")
        # A run records the name of its recipe, which a user's own need not repeat.
        settings = [Setting("recipe", option)] if default.override_key == "recipe" else []
        shown = None if file.is_shipped else str(file.path)
        with naming_file(file.path):
            for key, node in file.body.items():
                if key != "defaults":
                    key = f"{default.package}.{key}" if default.package else key
                    settings += from_yaml(self._schema, key, node, shown, is_literal=file.is_saved_run)
        if file.is_shipped:
            settings = [replace(setting, shipped_in=name) for setting in settings]
        return _Layer(name, settings, is_preset=file.is_shipped or group in self.groups)

    def _explain(self, error: Exception) -> str:
        """Put Hydra's message on one line. It names a config, which is replaced by the path of the user's file."""
        message = " ".join(str(error).partition("Config search path:")[0].split())
        blamed = self._own_files()
        if found := re.match(r"In '?([^':]+)'?: ", message):
            message = message[found.end() :]
            file = self._read_files.get(found[1])
            if file and not file.is_shipped:
                blamed = str(file.path)
        return f"{blamed}: {message}" if blamed else message

    def _own_files(self) -> str:
        return ", ".join(str(file.path) for file in self._read_files.values() if not file.is_shipped)

    def _find(self, name: str) -> Path | None:
        if name == _OWN_FILE:
            return self._file
        candidates = [folder / f"{name.removesuffix('.yaml')}.yaml" for folder in self._folders]
        found = [path for path in candidates if path.is_file()]
        if "/" in name and found[:1] == candidates[:1] and not found[-1].samefile(found[0]):
            raise UserError(f"{found[-1]} has the name of an option that bertscale ships. Give it another.")
        return found[0] if found else None

    def _read(self, name: str) -> _File:
        if name not in self._read_files:
            path = self._find(name)
            assert path is not None
            is_shipped = path.is_relative_to(CONF)
            self._read_files[name] = _read_shipped(path) if is_shipped else self._adapt(name, _read_file(path))
        return self._read_files[name]

    def _adapt(self, name: str, file: _File) -> _File:
        """Fit a user's file on top of the command's defaults, which are always there.

        So it need not include them, and may choose a group by `model: mini`, in its defaults list or outside it.
        """
        defaults = []
        chosen = {}
        for entry in file.defaults:
            if isinstance(entry, dict) and len(entry) == 1 and str(*entry).lstrip("/") in self.groups:
                chosen[str(*entry).lstrip("/")] = next(iter(entry.values()))
            elif entry not in ("train", "/train", self._command, f"/{self._command}"):
                defaults.append(entry)
        body = dict(file.body)
        for group in self.groups:
            node = body.get(group)
            if not isinstance(node, yaml.ScalarNode) or not node.value or name.startswith(f"{group}/"):
                continue
            if not file.is_saved_run:
                chosen[group] = body.pop(group).value
            elif node.value in self.options(group):  # a saved run has all that its recipe set, and needs no file of it
                chosen[group] = node.value
        defaults += [{f"override /{group}": option} for group, option in chosen.items()]
        return _File(file.path, file.package, defaults, body, file.is_saved_run)

    # Hydra calls these.

    @staticmethod
    def scheme() -> str:
        return "file"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return any((folder / config_path).is_dir() for folder in self._folders)

    def is_config(self, config_path: str) -> bool:
        return config_path == _ROOT or self._find(config_path) is not None

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return [*self.options(config_path)]

    def load_config(self, config_path: str) -> ConfigResult:
        self._loads += 1
        if self._loads > _MOST_INCLUDES:
            raise RecursionError
        package = None
        if config_path == _ROOT:
            defaults = [self._command, *([_OWN_FILE] if self._file else []), "_self_"]
        else:
            file = self._read(config_path)
            defaults = file.defaults
            package = file.package
        return ConfigResult(self.provider, self.path, OmegaConf.create({"defaults": defaults}), {"package": package})


def _origins(layers: Sequence[_Layer]) -> dict[str, str]:
    """Return the name of the preset that decides each key. One that only asks for a value decides nothing."""
    presets = [layer for layer in layers if layer.is_preset]
    names = {setting.key: layer.name for layer in presets for setting in layer.settings}
    merged = overlay(setting for layer in presets for setting in layer.settings)
    return {key: names[key] for key, setting in merged.items() if not setting.is_missing}


def _read_file(path: Path) -> _File:
    with naming_file(path):
        text, root = read_yaml(path)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise UserError(f"{path} holds no settings. Write each as `key: value`, with a space after the colon.")
        body = entries(root) if root else {}
        defaults = construct(body["defaults"]) if "defaults" in body else []
        if not isinstance(defaults, list):
            raise UserError(f"{path}: defaults must be a list, with a dash before each entry.")
        version = body.pop("format_version", None)
        if version is not None:
            check_format_version(construct(version), FORMAT_VERSION, str(path))
        package = ConfigSource._get_header_dict(text)["package"]
    return _File(path, package, defaults, body, is_saved_run=version is not None)


_read_shipped = functools.cache(_read_file)


@contextmanager
def naming_file(path: Path) -> Iterator[None]:
    """Turn a fault in a file into a message that names the file."""
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {', '.join(filter(None, [error.context, error.problem]))}.") from error
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UserError(f"{path}: {str(error).splitlines()[0]}.") from error
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
