"""Settings from a run's own `config.yaml`, whose `output` and mirror may be those of another folder."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import yaml

from bertscale.config.values import Setting
from bertscale.errors import UserError

logger = logging.getLogger(__name__)

CONFIG = "config.yaml"
_MIRROR = "checkpoint.mirror"


def with_own_folder(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """The run is the folder that holds its file, wherever that has been moved or copied to."""
    output = settings.get("output")
    file = _saved_in(output)
    if output is None or file is None or not _is_in_run_folder(file) or _is_same(file.parent, output.value):
        return dict(settings)
    logger.warning(
        f"The run is {file.parent}, which holds {CONFIG}, and not {output.value}. For another, type output=."
    )
    return {**settings, "output": replace(output, value=str(file.parent))}


def refuse_mirror_of_another_run(settings: Mapping[str, Setting]) -> None:
    """A repeat or a copy that inherited the mirror would take the place of the first run there."""
    file = _saved_in(settings.get(_MIRROR))
    if file is None or not settings[_MIRROR].value or settings["output"].is_missing:
        return
    mirror = settings[_MIRROR].value
    output = settings["output"].value
    owners = [file.parent] if _is_in_run_folder(file) else []
    owners.append(Path(str(yaml.safe_load(file.read_bytes()).get("output"))))
    is_new_folder = not any(_is_same(owner, output) for owner in owners)  # the first run may be out of sight
    for owner in owners:
        if (is_new_folder or _has_begun(owner)) and not _is_same(owner, output):
            raise UserError(
                f"{file} names the mirror of the run in {owner}. For a run of its own in {output}, add "
                f"{_MIRROR}= with a new place, or null. To go on there with that very run, type {_MIRROR}={mirror}."
            )


def _saved_in(setting: Setting | None) -> Path | None:
    """Of all files, only a saved run is read literally."""
    return Path(setting.place.rpartition(", line ")[0]) if setting and setting.place and setting.is_literal else None


def _is_in_run_folder(file: Path) -> bool:
    """A mirror is laid out as one, but its run lives elsewhere."""
    if file.name != CONFIG or not _has_begun(file.parent):
        return False
    checkpoint = yaml.safe_load(file.read_bytes()).get("checkpoint")
    return not (isinstance(checkpoint, dict) and _is_same(file.parent, checkpoint.get("mirror")))


def _has_begun(folder: Path) -> bool:
    return any((folder / name).exists() for name in (".lock", "checkpoints", "metrics.jsonl"))


def _is_same(folder: Path, location: object) -> bool:
    return isinstance(location, str) and folder.resolve() == Path(location).resolve()
