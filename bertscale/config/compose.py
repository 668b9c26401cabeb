"""From files, `key=value` words and keywords to a checked, frozen dataclass. docs/settings.md has the rules."""

import dataclasses
import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from bertscale.config import interpolation, saved_run, values
from bertscale.config.arguments import Arguments, Word, parse_arguments, parse_word
from bertscale.config.schema import type_of
from bertscale.config.sources import Sources
from bertscale.config.values import Setting
from bertscale.errors import ShowSettings, UserError, did_you_mean

Schema = TypeVar("Schema")

SWEEP_SECTION = "hydra.sweeper.params."
# The settings in each of these stand in for one another.
_ALTERNATIVES = [("train.steps", "train.tokens", "train.hours"), ("data", "mixture")]
_MODEL_DEFAULTS = "model/_common"
_DEFAULT_SIZE = "model/base"
_FAST_RECIPE = "recipe/fast"
_MOST_UNKNOWN_KEYS = 10  # to name in a message


class MissingSettings(UserError):
    """A setting that has no default was not given."""


@dataclasses.dataclass(frozen=True)
class Choices:
    """Where a command's settings came from, by their keys. The defaults are those of a caller that asks for nothing."""

    chosen: Collection[str] = ()  # set by the user, or by a size that `model=` or a recipe has picked
    # What is typed, or is changed by a file of the user's, with whether it differs from its default. A saved run and
    # the output of `--cfg job` list every key, so a file does not ask for all that it holds.
    deliberate: Mapping[str, bool] = dataclasses.field(default_factory=dict)
    recipe_rates: Collection[str] = ()  # learning rates that are the fast recipe's for a new model


def compose(
    schema: type[Schema], command: str, overrides: Sequence[str] = (), settings: Mapping[str, Any] | None = None
) -> Schema:
    """Start from conf/`command`.yaml. Apply the user's files, then `overrides` as typed, then Python `settings`."""
    arguments = parse_arguments(overrides)
    if arguments.multirun:
        raise UserError("--multirun is for the commands `bertscale train` and `bertscale finetune`.")
    merged = merge(schema, command, arguments, settings or {})
    merged = {key: setting for key, setting in merged.items() if not key.startswith(SWEEP_SECTION)}
    merged = saved_run.with_own_folder(merged)
    if arguments.cfg:
        raise ShowSettings(_as_yaml(schema, _with_own_dropout(merged), arguments))
    resolved = _with_own_dropout(_resolve(schema, merged))
    if command == "train":
        saved_run.refuse_mirror_of_another_run(resolved)
    return _validate(schema, command, resolved, _unanswered(merged) if command == "train" else [])


def find_choices(schema: type, command: str, overrides: Sequence[str], settings: Mapping[str, Any]) -> Choices:
    arguments = parse_arguments(overrides)
    names_size = "model" in [parse_word(word).key for word in arguments.words] or isinstance(settings.get("model"), str)
    defaults = [_MODEL_DEFAULTS] if names_size else [_MODEL_DEFAULTS, _DEFAULT_SIZE]
    layers = _in_order(schema, command, arguments, settings)
    merged = values.overlay(layers)
    presets = {setting.key: _with_type(schema, setting).value for setting in layers if setting.shipped_in}

    def is_chosen(file: str | None) -> bool:
        return file is None or (file.startswith("model/") and file not in defaults)

    def is_changed(setting: Setting) -> bool:
        return bool(_with_type(schema, setting).value != presets.get(setting.key))

    def is_deliberate(setting: Setting) -> bool:
        if setting.shipped_in or setting.value in (None, []):
            return False
        return not setting.place or (not setting.is_literal and is_changed(setting))

    return Choices(
        chosen={key for key, setting in merged.items() if is_chosen(setting.shipped_in)},
        deliberate={key: is_changed(setting) for key, setting in merged.items() if is_deliberate(setting)},
        recipe_rates=_recipe_rates(merged),
    )


def _recipe_rates(merged: Mapping[str, Setting]) -> list[str]:
    if "optimizer.lr" not in merged or merged["optimizer.lr"].shipped_in != _FAST_RECIPE:
        return []
    return ["optimizer.lr", *(key for key, setting in merged.items() if setting.value == "${optimizer.lr}")]


def as_typed(overrides: Sequence[str], settings: Mapping[str, Any]) -> list[str]:
    """Return the words of a command line that would set the same."""
    return [*overrides, *(f"{key}={'null' if value is None else value}" for key, value in values.flatten(settings))]


def find_sources(schema: type, command: str, arguments: Arguments, keywords: Mapping[str, Any]) -> Sources:
    """Return the folders and the file that `--config-dir`, `--config-name` and `config=` name."""
    folders = [_local_path(folder) for folder in arguments.config_dirs]
    for folder in folders:
        if not folder.is_dir():
            raise UserError(f"--config-dir {folder}: there is no such folder.")
    typed = [word.text for word in map(parse_word, arguments.words) if word.key == "config"]
    files = [_local_path(text) for text in typed]
    if keyword := keywords.get("config"):
        if not isinstance(keyword, str | os.PathLike):
            raise UserError("config= is the path of a YAML file. Give other settings as keywords of their own.")
        files = [_local_path(os.fspath(keyword))]
    if arguments.config_name:
        files.append(_find_by_name(arguments.config_name, folders))
    if len(files) > 1:
        raise UserError("Name one file, by config= or --config-name. Its defaults list can include others.")
    if files and files[0].is_dir():
        raise UserError(f"config={files[0]} is a folder. Name a file, such as {files[0] / 'config.yaml'}.")
    return Sources(schema, command, folders, files[0] if files else None)


def merge(schema: type, command: str, arguments: Arguments, keywords: Mapping[str, Any]) -> dict[str, Setting]:
    """Return each setting by its key, with no interpolation resolved yet."""
    return values.overlay(_in_order(schema, command, arguments, keywords))


def _in_order(schema: type, command: str, arguments: Arguments, keywords: Mapping[str, Any]) -> list[Setting]:
    """Return the settings of every source, from the weakest to the strongest."""
    sources = find_sources(schema, command, arguments, keywords)
    choices: dict[str, Word] = {}
    given: list[Setting] = []
    for word in map(parse_word, arguments.words):
        if word.key == "config":
            continue
        is_nested_parameter = word.prefix == "--" and word.text.startswith("{")
        if sources.is_choice(word.key, word.text) and not is_nested_parameter:
            choices[word.key] = word
        else:
            given += values.from_word(schema, word)
    for key, value in values.flatten({key: value for key, value in keywords.items() if key != "config"}):
        if key in sources.groups or (type_of(schema, key) is None and sources.is_choice(key, value)):
            choices[key] = Word("+", key, str(value))
        else:
            given += values.from_python(schema, key, value)

    keeps_hydras_order = bool(arguments.config_name) and sources.has_defaults_list()
    from_files = sources.settings(list(choices.values()), choices_win=not keeps_hydras_order)
    own = [setting for setting in from_files if setting.place]
    variables = {setting.key for setting in own if setting.key.startswith("_")}
    known = [setting.key for setting in from_files if not setting.place] + list(sources.groups)
    unknown = [setting for setting in [*own, *given] if setting.key not in variables and not _is_known(schema, setting)]
    if unknown:
        raise UserError(
            "\n".join(_explain_unknown(setting, command, known) for setting in unknown[:_MOST_UNKNOWN_KEYS])
        )
    replaced = _replaced_by(given)
    kept = [setting for setting in from_files if not (setting.place and values.overlaps(setting.key, replaced))]
    return [*kept, *given]


def _replaced_by(given: Sequence[Setting]) -> list[str]:
    """Return the keys that a file must yield. Typed `train.steps` would do nothing beside its `train.tokens`."""
    keys = [setting.key for setting in given if setting.value not in (None, {})]
    replaced = []
    for alternatives in _ALTERNATIVES:
        others = [name for name in alternatives if not values.overlaps(name, keys)]
        if len(others) < len(alternatives):
            replaced += others
    return replaced


def _local_path(text: str) -> Path:
    if "://" in text:
        raise UserError(f"{text}: a file of settings must be local. Copy it here first.")
    if not text:
        raise UserError("config= needs the path of a YAML file.")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path raises an error for an unknown user)


def _find_by_name(name: str, folders: Sequence[Path]) -> Path:
    for folder in folders:
        if (path := folder / f"{name.removesuffix('.yaml')}.yaml").is_file():
            return path
    raise UserError(f"--config-name {name}: no folder that --config-dir names holds {name.removesuffix('.yaml')}.yaml.")


def _is_known(schema: type, setting: Setting) -> bool:
    kind = type_of(schema, setting.key)
    if kind is None:
        return setting.place is not None and setting.key.startswith(SWEEP_SECTION)
    return not kind.is_section or setting.is_interpolation


def _explain_unknown(setting: Setting, command: str, known: list[str]) -> str:
    """Offer the nearest setting. A right name in the wrong section (`lr`, `train.lr`) is nearer than any respelling."""
    key = setting.key
    same_leaf = [name for name in known if name.rpartition(".")[2] == key.rpartition(".")[2]]
    inside = [name for name in known if name.startswith(f"{key}.")]
    candidates = same_leaf or inside
    if key.startswith("hydra."):
        hint = " Of Hydra's own settings, only hydra.sweeper.params in a file is used."
    elif key == "experiment":
        hint = " Name the folder that holds experiment/ with --config-dir."
    elif setting.place and key.partition(".")[2] in known:
        hint = f" For '{key.partition('.')[2]}', a file in a group needs `# @package _global_` as its first line."
    else:
        hint = f" Did you mean '{candidates[0]}'?" if candidates else did_you_mean(key, known)
    return setting.blame(f"'{key}' is not a setting of `bertscale {command}`.{hint}")


def _resolve(schema: type, merged: Mapping[str, Setting]) -> dict[str, Setting]:
    """Resolve the interpolations, and leave out the variables that only served them."""
    filled = dict(merged)
    for key, setting in merged.items():
        kind = type_of(schema, key)
        if setting.is_missing and kind and kind.is_optional:  # a recipe may ask for shards, which `plan` can do without
            filled[key] = Setting(key, None)
    resolved = {}
    for key, setting in interpolation.resolve(filled).items():
        kind = type_of(schema, key)
        if kind is None:
            continue
        value = setting.value
        if str in kind.members and isinstance(value, int | float) and not merged[key].is_literal:
            value = str(value)  # as in `name: ${seed}`
        resolved[key] = dataclasses.replace(setting, value=value if setting.is_missing else values.fit(value, kind))
    return resolved


def _with_own_dropout(settings: dict[str, Setting]) -> dict[str, Setting]:
    """Pretraining's default dropout is for a new model. One from `init=` keeps its own, which null stands for."""
    dropout = settings.get("model.dropout")
    if dropout and dropout.shipped_in == _MODEL_DEFAULTS and settings["init"].value:
        return settings | {dropout.key: Setting(dropout.key, None)}
    return settings


def _unanswered(merged: Mapping[str, Setting]) -> list[str]:
    """Return the keys that ask for a value. A mixture stands in for the `data` beside it."""
    mixed = {key.partition("mixture.")[0] + "data" for key in merged if "mixture." in key}
    return [key for key, setting in merged.items() if setting.is_missing and key not in mixed]


def _validate(schema: type[Schema], command: str, settings: Mapping[str, Setting], unanswered: list[str]) -> Schema:
    """Build the dataclass, or say all that is missing or wrong. `unanswered` may be None, as far as its type says."""
    given = {key: setting for key, setting in settings.items() if not setting.is_missing}
    missing = set(settings) - set(given)
    mistakes: dict[str, str] = {}
    try:
        config = pydantic.TypeAdapter(schema).validate_python(values.nest({key: given[key].value for key in given}))
    except UserError as error:  # a rule about several settings
        if not missing:
            raise UserError(_blame_rule(str(error), given)) from error
    except pydantic.ValidationError as error:
        for problem in error.errors():
            key = _key_at(schema, problem["loc"])
            setting = given.get(key, Setting(key, None))
            if problem["type"] == "missing":
                missing.add(key)
            elif not setting.is_interpolation:  # one that is still unresolved waits for a missing setting
                reason = problem["msg"].replace("Input", "it")
                mistakes.setdefault(key, setting.blame(f"{key}={problem['input']}: {reason}."))
    lines = list(mistakes.values())
    if missing:
        wanted = " and ".join(f"{key}=" for key in sorted(missing.union(unanswered)))
        lines.append(f"`bertscale {command}` needs {wanted}. See `bertscale {command} --help`.")
    if lines:
        raise (MissingSettings if missing else UserError)("\n".join(lines))
    return config


def _key_at(schema: type, location: Sequence[str | int]) -> str:
    """Past the names of a setting, Pydantic's location holds list indices and the branches of a union."""
    names = [str(part) for part in location]
    while len(names) > 1 and type_of(schema, ".".join(names)) is None:
        names.pop()
    return ".".join(names)


def _blame_rule(message: str, settings: Mapping[str, Setting]) -> str:
    """Put before a message the line of a user's file that sets the first key in it."""
    for key in re.findall(r"\w+(?:\.[\w-]+)+|\w+(?==)", message):
        if key in settings and settings[key].place:
            return settings[key].blame(message)
    return message


def _as_yaml(schema: type, merged: Mapping[str, Setting], arguments: Arguments) -> str:
    """Write what `--cfg job` prints. It is a file that `config=` takes."""
    settings = _resolve(schema, merged) if arguments.resolve else merged
    typed = {key: _with_type(schema, setting) for key, setting in settings.items()}
    if _recipe_rates(merged) and merged["init"].value:  # the run finds the rate for that model, if the file has none
        del typed["optimizer.lr"]
    package = arguments.package
    if package in typed and isinstance(typed[package].value, str):
        return str(typed[package].value)
    shown: Any = values.nest({key: interpolation.as_written(setting) for key, setting in typed.items()})
    for name in package.split(".") if package else []:
        if not isinstance(shown, dict) or name not in shown:
            raise UserError(f"--package {package} is not a section of the settings.")
        shown = shown[name]
    return yaml.safe_dump(shown, sort_keys=False).removesuffix("...\n").rstrip("\n")


def _with_type(schema: type, setting: Setting) -> Setting:
    """Turn a string into the number or boolean that it stands for. A wrong value is shown as it was given."""
    kind = type_of(schema, setting.key)
    if kind is None or kind.is_text or kind.is_section:
        return setting
    try:
        value = pydantic.TypeAdapter(kind.annotation).validate_python(values.fit(setting.value, kind))
    except pydantic.ValidationError:
        return setting
    return dataclasses.replace(setting, value=value)
