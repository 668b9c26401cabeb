"""The masked-token loss over a large vocabulary, a chunk of the vocabulary at a time.

Only one chunk's logits exist at once, so the backward pass computes them again: a fourth matmul beside the usual three.
Chunks of targets would spare that, but each would add to the whole of the decoder's gradient, in fp32, and before
fp16's loss scale is known. A chunk of the vocabulary writes its own rows of that gradient, once.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bertscale.model.loss import fix_width
from bertscale.model.soft_targets import SoftTargets

LARGEST_WHOLE_VOCABULARY = 2**16  # up to here the logits take less memory than the layers of Base do
CHUNK_SIZE = 2**14


def is_chunked(vocab_size: int) -> bool:
    return vocab_size > LARGEST_WHOLE_VOCABULARY


def count_chunks(vocab_size: int) -> int:
    return math.ceil(vocab_size / CHUNK_SIZE)


class _InChunks(nn.Module):
    """The decoder and a loss in one. It shares the decoder's parameters, so that stage 3 gathers them."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.summarize = Summarize()
        self.scaled_exp = ScaledExp()


class ChunkedLoss(_InChunks):
    def forward(self, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return each target's loss in fp32, and its likeliest token."""
        return _ChunkedLoss.apply(x, self.weight, self.bias, labels, _Kernels.of(self), None)[:2]


class DistillationLoss(_InChunks):
    def forward(self, x: Tensor, labels: Tensor, soft_targets: SoftTargets) -> tuple[Tensor, Tensor, Tensor]:
        """Return what `ChunkedLoss` does, and each target's loss against the teacher. The two share their matmuls."""
        return _ChunkedLoss.apply(x, self.weight, self.bias, labels, _Kernels.of(self), soft_targets)


class Summarize(nn.Module):
    is_compilable = True

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's largest logit in fp32, that logit's column, and the sum of exp(logit - largest)."""
        fix_width(logits)
        best, best_column = logits.max(-1)
        best = best.float()
        total = (logits - best[:, None]).exp_().sum(-1)
        return best, best_column, total


class ScaledExp(nn.Module):
    is_compilable = True

    def forward(self, logits: Tensor, best: Tensor, scale: Tensor) -> Tensor:
        """Return exp(logit - best) times each row's `scale`, in the precision of the logits."""
        fix_width(logits)
        exponentials = (logits - best[:, None]).exp_()  # fp32
        return exponentials.mul_(scale[:, None]).to(logits.dtype)


class _Kernels(NamedTuple):
    summarize: Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
    scaled_exp: Callable[[Tensor, Tensor, Tensor], Tensor]

    @staticmethod
    def of(loss: _InChunks) -> "_Kernels":
        """Calling a module in the backward pass would run stage 3's hooks for a forward pass."""
        return _Kernels(loss.summarize.forward, loss.scaled_exp.forward)


class _Chunk(NamedTuple):
    tokens: slice
    label_columns: Tensor  # [targets, 1]: each label's column, or any column if the label is in another chunk
    has_label: Tensor  # [targets, 1]


def _chunks(vocab_size: int, labels: Tensor) -> list[_Chunk]:
    starts = torch.arange(0, vocab_size, CHUNK_SIZE, device=labels.device)
    columns = labels[:, None] - starts[:, None, None]  # [chunks, targets, 1]
    has_label = (columns >= 0) & (columns < CHUNK_SIZE)
    columns *= has_label
    return [
        _Chunk(slice(start, start + CHUNK_SIZE), columns[number], has_label[number])
        for number, start in enumerate(range(0, vocab_size, CHUNK_SIZE))
    ]


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, kernels: _Kernels, soft: SoftTargets | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        chunks = _chunks(len(weight), labels)
        summaries = []
        soft_summaries = []
        for chunk in chunks:
            logits = F.linear(x, weight[chunk.tokens], bias[chunk.tokens])  # [targets, chunk size]
            label_logits = logits.gather(1, chunk.label_columns).where(chunk.has_label, 0)[:, 0]
            summaries.append((*kernels.summarize(logits), label_logits))
            if soft:
                soft_summaries.append(soft.summarize(logits, chunk.tokens))
        bests, best_columns, totals, label_logits = map(torch.stack, zip(*summaries, strict=True))  # [chunks, targets]

        # The largest logit is kept apart from the sum's logarithm: XLM-R's reach 80, which would cost two digits.
        best, best_chunk = bests.max(0)  # [targets]
        total = (totals * (bests - best).exp()).sum(0)
        losses = best - label_logits.sum(0) + total.log()
        predicted = best_chunk * CHUNK_SIZE + best_columns.gather(0, best_chunk[None])[0]
        soft_losses = None
        if soft:
            soft_losses, ctx.shares = soft.divergence(soft_summaries)

        ctx.save_for_backward(x, weight, bias, best, total, losses)
        ctx.soft = soft
        ctx.chunks = chunks
        ctx.kernels = kernels
        ctx.dtype = logits.dtype  # autocast may have chosen it, and is off in the backward pass
        ctx.mark_non_differentiable(predicted)
        return losses, predicted, soft_losses

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor, _: Tensor, d_soft_losses: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, bias, best, total, losses = ctx.saved_tensors
        d_x = torch.zeros_like(x, dtype=torch.float32)
        d_weight = torch.empty_like(weight)
        d_bias = torch.empty_like(bias)
        x = x.to(ctx.dtype)
        scale = d_losses / total
        # A label's probability minus one is taken in fp32, because 16 bits would round it to zero near certainty.
        d_label_logits = (d_losses * (-losses).expm1()).to(ctx.dtype)[:, None]  # [targets, 1]
        for number, (tokens, label_columns, has_label) in enumerate(ctx.chunks):
            rows = weight[tokens].to(ctx.dtype)  # [chunk size, hidden]
            logits = F.linear(x, rows, bias[tokens].to(ctx.dtype))  # [targets, chunk size]
            d_logits = ctx.kernels.scaled_exp(logits, best, scale)
            d_logits.scatter_(1, label_columns, d_label_logits.where(has_label, d_logits.gather(1, label_columns)))
            if ctx.soft:
                d_logits += ctx.soft.gradient(logits, tokens, ctx.shares[number], d_soft_losses)
            d_x += d_logits @ rows
            d_weight[tokens] = d_logits.T @ x
            d_bias[tokens] = d_logits.sum(0)
        return d_x, d_weight, d_bias, None, None, None
