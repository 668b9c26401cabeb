"""Moving a running engine's state into a checkpoint and back."""

from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors
from torch import Tensor, nn

from bertscale import files
from bertscale.errors import UserError
from bertscale.model.folder import WEIGHTS
from bertscale.model.names import TRAINING_ONLY, stored_parameters
from bertscale.train.checkpoint import store
from bertscale.train.checkpoint.store import OPTIMIZER
from bertscale.train.progress import Progress
from bertscale.train.zero.engine import Engine
from bertscale.train.zero.state import is_moment


def save(
    folder: Path,
    engine: Engine,
    progress: Progress,
    save_config_and_tokenizer: Callable[[Path], None],
    heartbeat: Callable[[], None],
) -> None:
    """All ranks gather one tensor at a time, and rank 0 writes it. The folder appears whole or not at all."""
    shapes_by_file: dict[str, dict[str, tuple[int, ...]]] = {WEIGHTS: {}, OPTIMIZER: {}}
    for key, shape in engine.state.shapes.items():
        shapes_by_file[_file_of(key)][key] = shape

    def gather_all() -> Iterator[Tensor]:
        for shapes in shapes_by_file.values():
            for key in shapes:
                yield engine.state.gather(key)
                heartbeat()

    def write(tensors: Iterator[Tensor]) -> None:
        with files.atomic(folder) as partial:
            save_config_and_tokenizer(partial)
            for name, shapes in shapes_by_file.items():
                store.write_tensors(partial / name, shapes, tensors)
            store.write_state(partial, progress)

    def take_part() -> None:
        tensors = gather_all()
        try:
            if engine.cluster.is_rank_zero:
                write(tensors)
        except OSError as error:
            remedy = "Earlier checkpoints are unharmed: fix that, and run the same command again."
            raise UserError(f"Could not write {folder}: {error.strerror or error}. {remedy}") from error
        finally:
            for _ in tensors:  # even after a failure, since the other ranks are waiting in these gathers
                pass

    engine.cluster.on_every_rank(take_part)


def restore_weights(folder: Path, model: nn.Module) -> None:
    """Call this before the engine takes the model over."""
    for name, parameter in stored_parameters(model).items():
        parameter.detach().copy_(_read(folder, name))


def restore_optimizer(folder: Path, engine: Engine, progress: Progress) -> None:
    for key in filter(is_moment, engine.state.shapes):
        engine.state.assign(key, _read(folder, key))
    engine.state.set_update_count(progress.step - progress.skipped_steps)
    if engine.loss_scale and progress.loss_scale:
        engine.loss_scale.restore(progress.loss_scale)


def _file_of(key: str) -> str:
    return OPTIMIZER if is_moment(key) or key.startswith(TRAINING_ONLY) else WEIGHTS


def _read(folder: Path, key: str) -> Tensor:
    """The file is mapped afresh for each tensor, so that a rank never holds more than one."""
    with safetensors.safe_open(folder / _file_of(key), "pt") as stored:
        return stored.get_tensor(key)
