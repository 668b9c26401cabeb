"""Torch's own operations, except on a CPU, where some are slow or sum bf16 gradients in bf16.

Each function computes what its namesake in `torch.nn.functional` does, and calls that on any other device.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16
CACHED_ELEMENTS = 2**18  # a chunk of this size stays in a core's cache between passes over it
_own_dropout = True


def on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def has_own_dropout(x: Tensor) -> bool:
    """Return whether dropout on `x` draws our masks, not torch's."""
    return _own_dropout and on_cpu(x)


@contextmanager
def torch_dropout() -> Iterator[None]:
    """Draw the masks that compiled code draws, on a CPU too, so that the two can be compared."""
    global _own_dropout
    _own_dropout = False
    try:
        yield
    finally:
        _own_dropout = True


class Embedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if not on_cpu(input) or self.weight.dtype == torch.float32:
            return F.embedding(input, self.weight)
        # The CPU kernel adds up a row's gradient in the table's precision, which loses most of a common id's.
        distinct, inverse = input.unique(return_inverse=True)
        return F.embedding(inverse, F.embedding(distinct, self.weight).float()).to(self.weight.dtype)


class LayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        if not on_cpu(input) or input.dtype == torch.float32:
            return torch.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)
        # The CPU kernel adds up the weight's and bias's gradients in bf16: 30% off at 4,000 tokens.
        normalized = F.layer_norm(input, self.normalized_shape, eps=self.eps)
        return normalized * self.weight if self.bias is None else torch.addcmul(self.bias, normalized, self.weight)


def dropout(x: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return x
    return _Dropout.apply(x, rate, _next_seed()) if has_own_dropout(x) else torch.dropout(x, rate, train=True)


def keep_mask(like: Tensor, rate: float, seed: int | None = None) -> Tensor:
    """Ones, and zeros at `rate`, from 16 random bits an element. Torch's own draw costs up to a sixth of a step."""
    size = like.numel()
    bits = np.random.SFC64(_next_seed() if seed is None else seed).random_raw(math.ceil(size / 4))
    keep = bits.view(np.uint16)[:size] >= round(rate * _LEVELS)
    return torch.from_numpy(keep.view(np.uint8)).view(like.shape).to(like.dtype)


def _next_seed() -> int:
    """From torch's generator, so that `manual_seed` and activation checkpointing govern our masks too."""
    return int(torch.randint(2**62, ()))


class _Dropout(torch.autograd.Function):
    """Draws the mask again for the backward pass, in place of storing it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float, seed: int) -> Tensor:
        ctx.rate, ctx.seed = rate, seed
        return keep_mask(x, rate, seed).mul_(x).mul_(1 / (1 - rate))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return keep_mask(grad, ctx.rate, ctx.seed).mul_(grad).mul_(1 / (1 - ctx.rate)), None, None


def cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss in fp32, and each row's likeliest class. May overwrite `logits`."""
    if on_cpu(logits):
        return _CrossEntropy.apply(logits, labels)
    return F.cross_entropy(logits.float(), labels, reduction="sum"), logits.argmax(-1)


class _CrossEntropy(torch.autograd.Function):
    """Turns the logits into their gradient in place, a few rows at a time, so that no fp32 copy of them is made."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        ctx.gradient = logits.detach()
        losses, predicted = torch.empty(len(labels), dtype=torch.float32), torch.empty_like(labels)
        rows = max(1, CACHED_ELEMENTS * torch.get_num_threads() // logits.shape[1])
        for start in range(0, len(labels), rows):
            part = slice(start, start + rows)
            scores = ctx.gradient[part].float()
            probabilities = scores.softmax(-1)
            # NumPy's argmax is vectorised, and its indexing has less overhead.
            z, p, label, row = scores.numpy(), probabilities.numpy(), labels[part].numpy(), np.arange(len(scores))
            best = predicted.numpy()[part] = z.argmax(-1)
            with np.errstate(invalid="ignore"):
                losses.numpy()[part] = z[row, best] - z[row, label] - np.log(p[row, best])
            p[row, label] -= 1
            ctx.gradient[part] = probabilities
        ctx.mark_non_differentiable(predicted)
        return losses.sum(), predicted

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
        gradient = ctx.gradient
        del ctx.gradient
        return gradient.mul_(float(grad)), None
