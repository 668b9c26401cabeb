"""The small layers that the heads of every family are made of."""

import functools
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from bertscale.model.config import PoolerActivation
from bertscale.model.cpu_kernels import LayerNorm
from bertscale.model.packing import Packed

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_new": functools.partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


class Transform(nn.Module):
    """A dense layer, an activation and a norm. It precedes the decoder, and in some families every head."""

    def __init__(self, hidden_size: int, activation: str, eps: float, bias: bool) -> None:
        super().__init__()
        self.dense = nn.Linear(hidden_size, hidden_size, bias=bias)
        self.activation = ACTIVATIONS[activation]
        self.norm = LayerNorm(hidden_size, eps, bias=bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(self.activation(self.dense(hidden)))  # [rows, hidden]


class Pooler(nn.Module):
    def __init__(self, hidden_size: int, activation: PoolerActivation = "tanh") -> None:
        super().__init__()
        self.dense = nn.Linear(hidden_size, hidden_size)
        self.activation = F.tanh if activation == "tanh" else F.relu

    def forward(self, hidden: Tensor, tokens: Packed) -> Tensor:
        """Return one vector per example, from the example's first output, which must be [CLS]."""
        first_outputs = tokens.output_spans.cu_seqlens[:-1]  # [examples]
        return self.activation(self.dense(hidden.index_select(0, first_outputs)))  # [examples, hidden]
