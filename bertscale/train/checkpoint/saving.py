"""Moving a running engine's state into a checkpoint and back."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors
from torch import Tensor, nn

from bertscale import files
from bertscale.errors import UserError
from bertscale.model.folder import WEIGHTS
from bertscale.model.names import TRAINING_ONLY, stored_parameters
from bertscale.train.checkpoint import store
from bertscale.train.checkpoint.store import OPTIMIZER, Progress
from bertscale.train.zero import internals
from bertscale.train.zero.engine import Engine


def _file_of(key: str) -> str:
    return OPTIMIZER if "/" in key or key.startswith(TRAINING_ONLY) else WEIGHTS


def save(
    folder: Path,
    engine: Engine,
    progress: Progress,
    save_config_and_tokenizer: Callable[[Path], None],
    heartbeat: Callable[[], None],
) -> None:
    """All ranks gather one tensor at a time, and rank 0 writes it. The folder appears whole or not at all."""
    shapes = {name: {k: v for k, v in engine.shapes.items() if _file_of(k) == name} for name in (WEIGHTS, OPTIMIZER)}

    def gather_all() -> Iterator[Tensor]:
        for key in itertools.chain(*shapes.values()):
            yield engine.gather(key)
            heartbeat()

    def take_part() -> None:
        tensors = gather_all()
        try:
            if engine.cluster.is_rank_zero:
                with files.atomic(folder) as partial:
                    save_config_and_tokenizer(partial)
                    for name, held in shapes.items():
                        store.write_tensors(partial / name, held, tensors)
                    store.write_state(partial, progress)
        except OSError as error:
            remedy = "Earlier checkpoints are unharmed: mend that, and run the same command again."
            raise UserError(f"Could not write {folder}: {error.strerror or error}. {remedy}") from error
        finally:
            deque(tensors, maxlen=0)  # even after a failure: the other ranks are waiting in these gathers

    progress.loss_scale = engine.scaler and internals.loss_scale_state(engine.scaler)
    engine.cluster.on_every_rank(take_part)


def restore_weights(folder: Path, model: nn.Module) -> None:
    """Before the engine takes the model over."""
    for name, parameter in stored_parameters(model).items():
        parameter.detach().copy_(_read(folder, name))


def restore_optimizer(folder: Path, engine: Engine, progress: Progress) -> None:
    for key in engine.shapes:
        if "/" in key:
            engine.assign(key, _read(folder, key))
    engine.set_updates(progress.step - progress.skipped_steps)
    if engine.scaler and progress.loss_scale:
        internals.restore_loss_scale(engine.scaler, progress.loss_scale)


def _read(folder: Path, key: str) -> Tensor:
    """Mapped afresh for each tensor, so that a rank never holds more than one."""
    with safetensors.safe_open(folder / _file_of(key), "pt") as stored:
        return stored.get_tensor(key)
