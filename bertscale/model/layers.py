"""The small layers that the heads of every family are made of."""

import torch.nn.functional as F
from torch import Tensor, nn

from bertscale.model.config import PoolerActivation
from bertscale.model.packing import Packed
from bertscale.ops.activation import linear_activation
from bertscale.ops.norm import LayerNorm


class Transform(nn.Module):
    """A dense layer, an activation and a norm. It precedes the decoder, and in some families every head."""

    def __init__(self, hidden_size: int, activation: str, eps: float, bias: bool) -> None:
        super().__init__()
        self.dense = nn.Linear(hidden_size, hidden_size, bias=bias)
        self.activation = activation
        self.norm = LayerNorm(hidden_size, eps, bias=bias)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.norm(linear_activation(hidden, self.dense, self.activation))  # [rows, hidden]


class Pooler(nn.Module):
    def __init__(self, hidden_size: int, activation: PoolerActivation = "tanh") -> None:
        super().__init__()
        self.dense = nn.Linear(hidden_size, hidden_size)
        self.activation = activation

    def forward(self, hidden: Tensor, tokens: Packed) -> Tensor:
        """Return one vector per example, from the example's first output, which must be [CLS]."""
        first_outputs = tokens.output_spans.cu_seqlens[:-1].clamp(max=len(hidden) - 1)  # padding may have none
        pooled = self.dense(hidden.index_select(0, first_outputs))  # [examples, hidden]
        return F.tanh(pooled) if self.activation == "tanh" else F.relu(pooled)
