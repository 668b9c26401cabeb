"""Passing a checkpoint that rank 0 has read to all ranks, a tensor at a time. No other rank opens its files."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from bertscale.model.names import stored_parameters
from bertscale.runtime.cluster import Cluster
from bertscale.train.checkpoint.store import Checkpoint
from bertscale.train.zero.state import is_moment

if TYPE_CHECKING:  # the engine imports DeepSpeed, which takes seconds
    from bertscale.train.zero.engine import Engine


def read_on_rank_zero(cluster: Cluster, read: Callable[[], Checkpoint | None]) -> Checkpoint | None:
    """Give rank 0 what `read` returns, and the other ranks its progress alone."""
    checkpoint = cluster.on_every_rank(read if cluster.is_rank_zero else lambda: None)
    progress = cluster.gather(checkpoint.progress if checkpoint else None)[0]
    return checkpoint or (Checkpoint(progress, {}) if progress else None)


def carried_weights(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """Return the weights that the optimizer does not know. They are copies, since a view would hold its whole file."""
    trained = {key.partition("/")[2] for key in checkpoint.tensors if is_moment(key)}
    return {key: tensor.clone() for key, tensor in checkpoint.tensors.items() if not (is_moment(key) or key in trained)}


def restore_weights(checkpoint: Checkpoint, model: nn.Module, cluster: Cluster) -> None:
    """Call this before the engine takes the model over."""
    for name, parameter in stored_parameters(model).items():
        parameter.detach().copy_(_receive(checkpoint, name, parameter.shape, cluster))


def restore_optimizer(checkpoint: Checkpoint, engine: "Engine") -> None:
    for key, shape in engine.state.shapes.items():
        if is_moment(key):
            engine.state.assign(key, _receive(checkpoint, key, shape, engine.cluster))
    checkpoint.tensors.clear()
    progress = checkpoint.progress
    engine.state.set_update_count(progress.step - progress.skipped_steps)
    if engine.loss_scale and progress.loss_scale:
        engine.loss_scale.restore(progress.loss_scale)


def _receive(checkpoint: Checkpoint, key: str, shape: Sequence[int], cluster: Cluster) -> Tensor:
    """Rank 0 lets go of each tensor, so that a file's memory is free once its last one has been passed on."""
    if cluster.is_rank_zero:
        tensor = checkpoint.tensors.pop(key).to(cluster.device)
    else:
        tensor = torch.empty(shape, dtype=torch.float32, device=cluster.device)
    cluster.broadcast(tensor)
    return tensor
