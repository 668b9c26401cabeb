"""What a model with a head returns, whatever its task."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class LossOutput(NamedTuple):
    """The result of one objective on one micro-batch.

    It holds sums, not means, because the step divides by its whole count of targets.
    """

    loss: Tensor  # scalar, fp32
    correct: Tensor | None  # scalar, where the objective has an accuracy
    outputs: Tensor  # what evaluation needs: predicted ids, logits or log-probabilities


def fix_width(logits: Tensor) -> None:
    """Keep the classes out of the symbolic sizes, or a compiled kernel would load two bytes at a time."""
    if torch.compiler.is_compiling():
        torch._dynamo.mark_static(logits, 1)


def sums_of(results: Mapping[str, LossOutput]) -> dict[str, Tensor]:
    """Return what adds up over micro-batches and ranks, as NAME/loss and NAME/correct."""
    sums = {}
    for name, result in results.items():
        sums[f"{name}/loss"] = result.loss.detach()
        if result.correct is not None:
            sums[f"{name}/correct"] = result.correct
    return sums


def weighted_loss(results: Mapping[str, LossOutput], weights: Tensor) -> Tensor:
    """Return the weighted sum of the losses. `weights` has one number for each objective, sorted by name."""
    return (torch.stack([results[name].loss for name in sorted(results)]) * weights).sum()
