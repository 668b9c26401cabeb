"""A linear layer with its activation."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from bertscale.ops import dispatch
from bertscale.ops.dropout import Mask, dropout

# By their names in a `config.json`.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def linear_activation(x: Tensor, linear: nn.Linear, name: str, is_gated: bool = False, rate: float = 0.0) -> Tensor:
    """Return dropout(activation(linear(x))). If gated, the first half is activated, and multiplied by the second."""
    if dispatch.kernels.triton:
        from bertscale.ops.triton.activation import Activation

        return Activation.apply(F.linear(x, linear.weight), linear.bias, name, is_gated, Mask.draw(rate, x.device))
    if not is_gated:
        return dropout(ACTIVATIONS[name](linear(x)), rate)
    signal, gate = linear(x).chunk(2, -1)
    return dropout(ACTIVATIONS[name](signal.contiguous()) * gate, rate)
