"""The fp32 tensors that a checkpoint holds, by name, however ZeRO has spread them over the ranks."""

import torch
from torch import Tensor

from bertscale.errors import UserError
from bertscale.runtime.cluster import Cluster
from bertscale.train.zero.pieces import Piece, assemble


def is_moment(key: str) -> bool:
    """A weight's key is its stored name, and that of one of its moments is MOMENT/NAME."""
    return "/" in key


class ShardedState:
    """`cluster` holds the ranks that share the state, which at stage 0 is this rank alone."""

    def __init__(self, pieces: dict[Tensor, list[Piece]], optimizer: torch.optim.Optimizer, cluster: Cluster) -> None:
        self._optimizer = optimizer
        self._cluster = cluster
        self._parts: dict[str, tuple[Piece, Tensor]] = {}  # a key's piece, and a view of this rank's values
        for weights, members in pieces.items():
            moments = {f"{name}/": flat for name, flat in optimizer.state[weights].items() if name != "step"}
            for prefix, flat in {"": weights, **moments}.items():
                for piece in members:
                    self._parts[prefix + piece.name] = piece, flat.detach().view(-1)[piece.in_flat]
        self.shapes = {key: piece.shape for key, (piece, _) in sorted(self._parts.items())}

    def gather(self, key: str) -> Tensor:
        """Return one of the tensors in `shapes`, whole. Every rank must call this, in the same order."""
        piece, values = self._parts[key]
        return assemble(piece, values, self._cluster)

    def assign(self, key: str, whole: Tensor) -> None:
        """Take this rank's part of a tensor. The 16-bit working copy of a weight is not touched."""
        piece, values = self._parts[key]
        values.copy_(whole.view(-1)[piece.in_parameter])

    def set_update_count(self, count: int) -> None:
        """Set the number of steps that the optimizer has taken, which its bias correction goes by."""
        for state in self._optimizer.state.values():
            state["step"].fill_(count)

    def take_exact_weights(self, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        """DeepSpeed made its master copy from rounded weights. Finding those proves that we read its layout right."""
        for name, weight in weights.items():
            piece, values = self._parts[name]
            if not values.cpu().to(dtype).equal(weight.view(-1)[piece.in_parameter].to(dtype)):
                raise UserError(
                    f"DeepSpeed does not hold {name} where bertscale expects it, so checkpoints would be wrong. "
                    "Remove the deepspeed.* key that changes ZeRO's layout, such as round_robin_gradients; or check "
                    "that init= has the same finite weights on every node."
                )
            self.assign(name, weight)
