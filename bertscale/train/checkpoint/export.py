"""`bertscale export`: a checkpoint, or the average of several, as a model folder, with no cluster and no DeepSpeed."""

import logging
from pathlib import Path

import safetensors
from torch import Tensor

from bertscale import files
from bertscale.config.train import ExportConfig
from bertscale.errors import UserError
from bertscale.model.folder import open_model
from bertscale.model.weight_files import WEIGHTS
from bertscale.train.checkpoint import store
from bertscale.train.checkpoint.finishing import finish_model_folder
from bertscale.train.progress import Progress

logger = logging.getLogger(__name__)


def export(config: ExportConfig) -> Path:
    output = Path(config.output)
    files.require_empty(output)
    checkpoints = _choose(Path(config.run), config.steps)
    if len(checkpoints) == 1:
        store.copy_model(checkpoints[0], output)
    else:
        _write_average(checkpoints, output)
    return output


def _choose(run: Path, steps: list[int | str]) -> list[Path]:
    """Return verified checkpoints. `run` is a run folder, or is itself a checkpoint."""
    if (run / store.STATE).exists():
        if steps:
            raise UserError(f"run={run} is one checkpoint. Leave out step=, or name its run folder.")
        store.verify(run)
        return [run]
    if not steps:
        return [_latest_unless_diverged(run)]
    numbers = [step if isinstance(step, int) else _best_step(run) for step in steps]
    if len(set(numbers)) < len(numbers):
        raise UserError(f"step={numbers} names a step twice.")
    return [_of_step(run, step) for step in numbers]


def _latest(run: Path) -> tuple[Path, Progress]:
    if found := store.latest_valid_checkpoint(run):
        return found
    raise UserError(f"run={run} holds no checkpoint.")


def _latest_unless_diverged(run: Path) -> Path:
    folder, progress = _latest(run)
    _refuse_if_diverged(run, "latest", progress)
    return folder


def _refuse_if_diverged(run: Path, which: str, progress: Progress) -> None:
    if progress.is_far_from_best:
        good = f"The last good one is step={progress.good_checkpoint}. " if progress.good_checkpoint else ""
        raise UserError(
            f"The {which} checkpoint of run={run} was saved while the loss was far above its best. "
            f"{good}To export the {which} all the same, set step={progress.step}."
        )


def _best_step(run: Path) -> int:
    _, progress = _latest(run)
    if progress.best_step is None:
        raise UserError(f"step=best needs a run that was evaluated with checkpoint.keep_best=true. {run} was not.")
    folder = store.checkpoint_folder(run, progress.best_step)
    if not folder.is_dir():
        raise UserError(
            f"The best step, {progress.best_step:,}, is not in run={run}. It was pruned before the run was rewound, "
            f"or is in its mirror alone. It has: {_held(run)}."
        )
    # Each phase has a best of its own, even one that was wrecked before its first evaluation.
    _refuse_if_diverged(run, "best", store.verify(folder, only=store.STATE))
    logger.info(f"The best step is {progress.best_step:,}, with a held-out loss of {progress.best_loss:.5g}.")
    return progress.best_step


def _of_step(run: Path, step: int) -> Path:
    folder = store.checkpoint_folder(run, step)
    if not folder.is_dir():
        raise UserError(f"run={run} has no checkpoint of step {step}. It has: {_held(run)}.")
    store.verify(folder)
    return folder


def _held(run: Path) -> str:
    return ", ".join(path.name for path in store.list_checkpoints(run)) or "none"


def _write_average(checkpoints: list[Path], output: Path) -> None:
    """Average one weight at a time, so that memory does not grow with the model or the number of checkpoints."""
    first = checkpoints[0]
    for other in checkpoints[1:]:
        if open_model(str(other)).config != open_model(str(first)).config:
            raise UserError(f"{first} and {other} differ in their config.json. Average steps of one phase.")
    with safetensors.safe_open(first / WEIGHTS, "pt") as stored:
        shapes = {name: tuple(stored.get_slice(name).get_shape()) for name in stored.offset_keys()}

    def read(folder: Path, name: str) -> Tensor:
        with safetensors.safe_open(folder / WEIGHTS, "pt") as stored:
            return stored.get_tensor(name).double()

    def mean(name: str) -> Tensor:
        total = read(first, name)
        for folder in checkpoints[1:]:
            total += read(folder, name)
        return (total / len(checkpoints)).float()

    progress = {folder: store.verify(folder, only=store.STATE) for folder in checkpoints}
    latest = max(checkpoints, key=lambda folder: progress[folder].step)  # for its trained length
    names = [name for name in files.names_below(latest) if name not in (*store.TENSOR_FILES, store.STATE)]
    with files.atomic(output) as partial:
        store.copy_files(latest, names, partial)
        store.write_tensors(partial / WEIGHTS, shapes, map(mean, shapes))
        finish_model_folder(partial, list(progress.values()))
