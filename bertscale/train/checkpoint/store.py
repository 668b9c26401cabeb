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
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from bertscale import files
from bertscale.errors import UserError, check_format_version
from bertscale.model.config import EncoderConfig
from bertscale.model.folder import open_model

FORMAT_VERSION = 1
OPTIMIZER = "optimizer.safetensors"
STATE = "state.json"
logger = logging.getLogger(__name__)


@dataclass
class Progress:
    """All that a run remembers besides its tensors. Examples and random numbers follow from `step`."""

    step: int = 0
    skipped_steps: int = 0
    tokens: int = 0
    examples: int = 0
    unlogged: dict[str, float] = field(default_factory=dict)  # sums over the steps since the last logged one
    evaluation: dict[str, float] = field(default_factory=dict)  # the latest
    warmup_steps: int = 0  # of the current phase; kept when the phase is extended
    before_decay: int | None = None  # under the wsd schedule, the step from which a longer run goes on
    loss_scale: dict[str, float] | None = None
    identity: dict[str, Any] = field(default_factory=dict)  # the settings that a resumed run must keep
    micro_batch_sizes: dict[str, int] = field(default_factory=dict)  # what `auto` chose, by what it was chosen for


class DamagedCheckpoint(UserError):
    pass


def checkpoint_folder(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step}"


def list_checkpoints(run: Path) -> list[Path]:
    """Newest first."""
    named = (re.fullmatch(r"step-(0|[1-9]\d*)", path.name) for path in (run / "checkpoints").glob("*"))
    return [checkpoint_folder(run, step) for step in sorted((int(name[1]) for name in named if name), reverse=True)]


def write_tensors(path: Path, shapes: dict[str, tuple[int, ...]], tensors: Iterator[Tensor]) -> None:
    """An fp32 safetensors file, written as the tensors arrive. The library's own writer wants them all at once."""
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
                raise UserError(f"{name} is no longer finite: the run has diverged. Try a lower optimizer.lr.")
            file.write(tensor.cpu().numpy().astype("<f4", copy=False).data)


def write_state(folder: Path, progress: Progress) -> None:
    """The last file of a checkpoint, with the checksums of the others and of itself."""
    checksums = {path.name: files.checksum(path) for path in sorted(folder.iterdir())}
    state = {"format_version": FORMAT_VERSION, "progress": dataclasses.asdict(progress), "files": checksums}
    (folder / STATE).write_text(json.dumps(state | {"checksum": digest(state)}, indent=1), encoding="utf-8")


def verify(folder: Path, only: str | None = None) -> Progress:
    """Check every byte of a checkpoint, or of one file in it."""
    try:
        state = json.loads((folder / STATE).read_bytes())
        version, checksum = state["format_version"], state.pop("checksum", None)
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise DamagedCheckpoint(f"Checkpoint {folder} is damaged: its {STATE} is missing or unreadable.") from error
    check_format_version(version, FORMAT_VERSION, f"Checkpoint {folder}")
    if checksum != digest(state):
        raise DamagedCheckpoint(f"Checkpoint {folder} is damaged: its {STATE} does not match its checksum.")
    for name, expected in state["files"].items():
        if only in (None, name) and (not (folder / name).is_file() or files.checksum(folder / name) != expected):
            raise DamagedCheckpoint(
                f"Checkpoint {folder} is damaged: its {name} is missing or does not match its checksum."
            )
    return Progress(**state["progress"])


def latest_valid_checkpoint(run: Path) -> tuple[Path, Progress] | None:
    """None only if the run has no checkpoint at all."""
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
    """The shape of the model in a run's checkpoints, if it has any."""
    for folder in list_checkpoints(run):
        with suppress(DamagedCheckpoint):
            verify(folder, only="config.json")
            return open_model(str(folder)).config
    return None


def set_aside_after(run: Path, step: int, reason: str) -> None:
    """Keep the checkpoints past `step` under names that are never resumed from, reused or pruned."""
    for folder in itertools.takewhile(lambda path: path != checkpoint_folder(run, step), list_checkpoints(run)):
        names = (folder.with_name(f"{folder.name}.{reason}{f'-{n}' if n else ''}") for n in itertools.count())
        logger.warning(f"The {reason} checkpoint is kept as {folder.rename(next(n for n in names if not n.exists()))}.")


def prune(run: Path, keep: int, spare: int | None) -> None:
    for folder in list_checkpoints(run)[keep:]:
        if spare is None or folder != checkpoint_folder(run, spare):
            files.remove(folder)


def copy_model(checkpoint: Path, output: Path) -> None:
    with files.atomic(output) as partial:
        shutil.copytree(checkpoint, partial, ignore=shutil.ignore_patterns(OPTIMIZER, STATE))


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
