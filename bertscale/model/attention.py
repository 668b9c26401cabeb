"""Attention over a flat run of tokens that never crosses from one example into another."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from bertscale.model import cpu_kernels
from bertscale.model.packing import Spans

_SHORT = 512  # up to this length, storing the probabilities costs little memory


def attend(
    query: Tensor, key: Tensor, value: Tensor, queries: Spans, keys: Spans, dropout: float, window: int | None = None
) -> Tensor:
    """Tensors are [rows, heads, head size]. An example may have fewer queries than keys.

    With a `window`, a token sees that many to either side. Distance goes by row, so every token must then be a query.
    """
    if has_flash(query.device, query.dtype, query.shape[-1]):
        # The kernel behind `varlen_attn`, which does not pass a dropout rate on to it.
        return torch.ops.aten._flash_attention_forward(
            query, key, value, queries.cu_seqlens, keys.cu_seqlens, queries.max_length, keys.max_length, dropout,
            is_causal=False, return_debug_mask=False, window_size_left=window, window_size_right=window,
        )[0]  # fmt: skip

    # No variable-length kernel here, so attention alone sees a padded grid.
    query_grid = _Grid(queries, query)
    key_grid = query_grid if queries is keys else _Grid(keys, key)
    padded = query_grid.pad(query), key_grid.pad(key), key_grid.pad(value)  # [examples, heads, length, head size]
    visible = key_grid.filled[:, None, None, :]
    if window is not None:
        position = torch.arange(keys.max_length, device=key.device)
        visible = visible & ((position[:, None] - position).abs() <= window)
    # Not minus infinity, which would give NaN for an empty slot whose whole window is empty.
    bias = (~visible).to(query.dtype) * (torch.finfo(query.dtype).min / 2)
    if cpu_kernels.has_own_dropout(query) and (
        dropout or (query.dtype == torch.bfloat16 and keys.max_length <= _SHORT)
    ):
        return query_grid.unpad(_CpuAttention.apply(*padded, bias, dropout))
    return query_grid.unpad(F.scaled_dot_product_attention(*padded, attn_mask=bias, dropout_p=dropout))


def has_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """Return whether attention goes to the flash kernel."""
    return dtype != torch.float32 and _has_flash(device, head_size)


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device, head_size: int) -> bool:
    built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return built and torch.cuda.get_device_capability(device) >= (8, 0) and head_size % 8 == 0 and head_size <= 128


class _Grid:
    """Moves [rows, heads, head size] to and from [examples, heads, length, head size], by one gather each way."""

    def __init__(self, spans: Spans, like: Tensor) -> None:
        num_rows, num_heads, _ = like.shape
        arange = functools.partial(torch.arange, device=like.device)
        starts, stops = spans.cu_seqlens[:-1].long(), spans.cu_seqlens[1:].long()
        row, head = starts[:, None] + arange(spans.max_length), arange(num_heads)
        self.filled = row < stops[:, None]  # [examples, length]
        self.to_grid = row.minimum(stops[:, None] - 1)[:, None, :] * num_heads + head[:, None]
        example = torch.searchsorted(stops, arange(num_rows), right=True)
        position = arange(num_rows) - starts[example]
        self.to_rows = (example[:, None] * num_heads + head) * spans.max_length + position[:, None]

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
        return grad if used is None else grad.mul_(used.to(grad.dtype)), None, None, None


class _CpuAttention(torch.autograd.Function):
    """On a CPU, any dropout sends torch's attention down an unfused path in fp32, and its bf16 backward is slow.

    It works through a few heads at a time, in cache, and keeps one number a score for the backward pass: the
    probability, negated where it was kept.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rate: float) -> Tensor:
        bias = bias.expand(-1, query.shape[1], -1, -1).flatten(0, 1)
        output = torch.empty_like(query)
        signed = []
        for part, (q, k, v, out) in _by_heads(query, key, value, output):
            probabilities = torch.baddbmm(bias[part], q, k.mT, alpha=q.shape[-1] ** -0.5).softmax(-1)
            kept = cpu_kernels.keep_mask(probabilities, rate).mul_(probabilities) if rate else probabilities
            out.baddbmm_(kept, v, beta=0, alpha=1 / (1 - rate))
            signed.append(probabilities.sub_(kept, alpha=2))
        ctx.rate = rate
        ctx.save_for_backward(query, key, value, *signed)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *signed = ctx.saved_tensors
        grads = [torch.empty_like(x) for x in (query, key, value)]
        scale = query.shape[-1] ** -0.5 / (1 - ctx.rate)
        chunks = _by_heads(query, key, value, grad, *grads)
        for (_, (q, k, v, d_out, d_q, d_k, d_v)), stored in zip(chunks, signed, strict=True):
            minus_kept = stored.clamp_max(0)
            d_v.baddbmm_(minus_kept.mT, d_out, beta=0, alpha=-1 / (1 - ctx.rate))
            minus_d_scores = torch.bmm(d_out, v.mT).mul_(minus_kept)
            minus_d_scores.addcmul_(stored.abs(), minus_d_scores.sum(-1, keepdim=True), value=-1)
            d_q.baddbmm_(minus_d_scores, k, beta=0, alpha=-scale)
            d_k.baddbmm_(minus_d_scores.mT, q, beta=0, alpha=-scale)
        return *grads, None, None


def _by_heads(query: Tensor, key: Tensor, *others: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
    heads = max(1, cpu_kernels.CACHED_ELEMENTS // (query.shape[2] * key.shape[2])) * torch.get_num_threads()
    flat = [x.flatten(0, 1) for x in (query, key, *others)]
    for start in range(0, len(flat[0]), heads):
        part = slice(start, start + heads)
        yield part, [x[part] for x in flat]
