"""Checkpoints: fp32 weights and optimizer moments by parameter name, which know nothing of ranks or ZeRO stage.

A checkpoint is a model folder with two more files, so `init=` takes one as it is. See docs/runs.md.
"""

import dataclasses
import hashlib
import itertools
import json
import logging
import math
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from bertscale import files
from bertscale.errors import Diverged, UserError, check_format_version
from bertscale.model.config import EncoderConfig
from bertscale.model.folder import open_model
from bertscale.train.checkpoint import history
from bertscale.train.progress import Progress

FORMAT_VERSION = 1
OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"
logger = logging.getLogger(__name__)


class DamagedCheckpoint(UserError):
    """A file of a checkpoint is missing, or is not what was written."""


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step}"


def saved_steps(run: Path) -> list[int]:
    """List the steps that have a checkpoint, newest first."""
    matches = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in (run / "checkpoints").glob("*"))
    return sorted((int(match[1]) for match in matches if match), reverse=True)


def list_checkpoints(run: Path) -> list[Path]:
    """List the folders, newest first."""
    return [checkpoint_folder(run, step) for step in saved_steps(run)]


def write_tensors(path: Path, shapes: dict[str, tuple[int, ...]], tensors: Iterator[Tensor]) -> None:
    """Write an fp32 safetensors file as the tensors arrive. The library's own writer wants them all at once."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    ends = itertools.accumulate((4 * math.prod(shape) for shape in shapes.values()), initial=0)
    for (name, shape), offsets in zip(shapes.items(), itertools.pairwise(ends), strict=True):
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        for name in shapes:
            tensor = next(tensors)
            if not tensor.isfinite().all():
                remedy = "Go back with `bertscale rewind`, which lists the steps, and lower the learning rate."
                raise Diverged(f"{name} is no longer finite: the run has diverged. {remedy}")
            file.write(tensor.cpu().numpy().astype("<f4", copy=False).data)


def write_state(folder: Path, progress: Progress) -> None:
    """Write the last file of a checkpoint, with the checksums of the others and of itself."""
    checksums = {path.name: files.checksum(path) for path in sorted(folder.iterdir())}
    state = {"format_version": FORMAT_VERSION, "progress": dataclasses.asdict(progress), "files": checksums}
    (folder / STATE).write_text(json.dumps(state | {"checksum": _digest(state)}, indent=1), encoding="utf-8")


def verify(folder: Path, only: str | None = None) -> Progress:
    """Check every byte of a checkpoint, or of one file in it."""
    try:
        state = json.loads((folder / STATE).read_bytes())
        version = state["format_version"]
        checksum = state.pop("checksum", None)
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"Checkpoint {folder} is damaged: its {STATE} is missing or unreadable.") from error
    check_format_version(version, FORMAT_VERSION, f"Checkpoint {folder}")
    if checksum != _digest(state):
        raise DamagedCheckpoint(f"Checkpoint {folder} is damaged: its {STATE} does not match its checksum.")
    for name, expected in state["files"].items():
        if only not in (None, name):
            continue
        if not (folder / name).is_file() or files.checksum(folder / name) != expected:
            fault = f"its {name} is missing or does not match its checksum"
            raise DamagedCheckpoint(f"Checkpoint {folder} is damaged: {fault}.")
    return Progress.from_stored(state["progress"])


def latest_valid_checkpoint(run: Path) -> tuple[Path, Progress] | None:
    """Return None only if the run has no checkpoint at all."""
    checkpoints = list_checkpoints(run)
    for folder in checkpoints:
        try:
            return folder, verify(folder)
        except DamagedCheckpoint as error:
            if folder == checkpoints[-1]:
                remedy = f"Restore it from a copy, or move {folder.parent} away to start again from step 0."
                raise UserError(f"{error} There is no earlier one. {remedy}") from error
            logger.warning(f"{error} Taking the one before.")
    return None


def saved_encoder_config(run: Path) -> EncoderConfig | None:
    """Return the config of the encoder that a run began with, if it has a checkpoint. A phase may have changed it."""
    for folder in list_checkpoints(run):
        with suppress(DamagedCheckpoint):
            progress = verify(folder, only="config.json")
            if history.is_abandoned(progress, history.read(run)):
                continue
            identity = progress.identity
            latest = open_model(str(folder)).config
            fields = dataclasses.asdict(latest)
            return type(latest)(**{name: identity.get(f"model.{name}", value) for name, value in fields.items()})
    return None


def set_aside_after(run: Path, step: int, reason: str) -> None:
    """Keep the checkpoints past `step` under names that are never resumed from, reused or pruned."""
    for folder in list_checkpoints(run):
        if folder == checkpoint_folder(run, step):
            break
        target = set_aside(folder, reason)
        logger.warning(f"The {reason} checkpoint is kept as {target}.")


def set_aside(folder: Path, reason: str) -> Path:
    return folder.rename(unused_path(folder.with_name(f"{folder.name}.{reason}")))


def unused_path(path: Path) -> Path:
    """Return `path`, with a number after its name if it is taken."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(1))
    return next(each for each in itertools.chain([path], numbered) if not each.exists())


def copy_model(checkpoint: Path, output: Path) -> None:
    with files.atomic(output) as partial:
        shutil.copytree(checkpoint, partial, ignore=shutil.ignore_patterns(OPTIMIZER, STATE))


def narrow_state(folder: Path, names: set[str]) -> None:
    """Make the state of a partial copy of a checkpoint list only the files `names`, with their original checksums."""
    state = json.loads((folder / STATE).read_bytes())
    del state["checksum"]
    state["files"] = {name: state["files"][name] for name in sorted(names)}
    (folder / STATE).write_text(json.dumps(state | {"checksum": _digest(state)}), encoding="utf-8")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
