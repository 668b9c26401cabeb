"""Attention over a flat run of tokens that never crosses from one example into another."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bertscale.model import cpu_kernels
from bertscale.model.packing import Spans


def attend(
    query: Tensor, key: Tensor, value: Tensor, queries: Spans, keys: Spans, dropout: float, window: int | None = None
) -> Tensor:
    """Return one row for each query. Tensors are [rows, heads, head size]. An example may have fewer queries than keys.

    With a `window`, a token sees that many to either side. Distance counts rows, so every token must then be a query.
    """
    if has_flash(query.device, query.dtype, query.shape[-1]):
        # This is the kernel behind `varlen_attn`. It is called directly because that function takes no dropout rate.
        return torch.ops.aten._flash_attention_forward(
            query, key, value, queries.cu_seqlens, keys.cu_seqlens, queries.max_length, keys.max_length, dropout,
            is_causal=False, return_debug_mask=False, window_size_left=window, window_size_right=window,
        )[0]  # fmt: skip

    # There is no variable-length kernel here, so attention alone sees a padded grid.
    query_grid = _Grid(queries, query)
    key_grid = query_grid if queries is keys else _Grid(keys, key)
    padded = query_grid.pad(query), key_grid.pad(key), key_grid.pad(value)  # [examples, heads, length, head size]
    visible = key_grid.filled[:, None, None, :]  # [examples, 1, 1, length]
    if window is not None:
        position = torch.arange(keys.max_length, device=key.device)
        visible = visible & ((position[:, None] - position).abs() <= window)  # [examples, 1, length, length]
    # The bias is finite, because minus infinity would give NaN for an empty slot whose whole window is empty.
    bias = (~visible).to(query.dtype) * (torch.finfo(query.dtype).min / 2)
    return query_grid.unpad(cpu_kernels.attention(*padded, bias, dropout))


def has_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Return whether attention goes to the flash kernel."""
    return dtype != torch.float32 and _has_flash(device, head_size)


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device, head_size: int) -> bool:
    if device.type != "cuda" or not torch.backends.cuda.is_flash_attention_available():
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0) and head_size % 8 == 0 and head_size <= 128


class _Grid:
    """A grid moves [rows, heads, head size] to and from [examples, heads, length, head size], by one gather."""

    def __init__(self, spans: Spans, like: Tensor) -> None:
        num_rows, num_heads, _ = like.shape
        arange = functools.partial(torch.arange, device=like.device)
        starts = spans.cu_seqlens[:-1].long()  # [examples]
        stops = spans.cu_seqlens[1:].long()
        row = starts[:, None] + arange(spans.max_length)  # [examples, length]
        head = arange(num_heads)
        self.filled = row < stops[:, None]  # [examples, length]
        row = row.minimum(stops[:, None] - 1)
        self.to_grid = row[:, None, :] * num_heads + head[:, None]  # [examples, heads, length]
        example = torch.searchsorted(stops, arange(num_rows), right=True)  # [rows]
        position = arange(num_rows) - starts[example]  # [rows]
        self.to_rows = (example[:, None] * num_heads + head) * spans.max_length + position[:, None]  # [rows, heads]

    def pad(self, rows: Tensor) -> Tensor:
        """Empty slots repeat their example's last row. They are masked as keys and discarded as queries."""
        return _Gather.apply(rows, self.to_grid, self.to_rows, None)

    def unpad(self, grid: Tensor) -> Tensor:
        return _Gather.apply(grid, self.to_rows, self.to_grid, self.filled[:, None, :, None])


class _Gather(torch.autograd.Function):
    """A gather whose gradient is the inverse gather, where autograd would scatter and add."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, used: Tensor | None) -> Tensor:
        ctx.save_for_backward(inverse, used)
        return F.embedding(index, x.flatten(0, -2))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        inverse, used = ctx.saved_tensors
        grad = F.embedding(inverse, grad.flatten(0, -2))
        if used is not None:
            grad.mul_(used.to(grad.dtype))
        return grad, None, None, None
