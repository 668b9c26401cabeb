"""What a model with a head returns, whatever its task."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor


class LossOutput(NamedTuple):
    """One objective on one micro-batch. Sums, not means: the step divides by its whole count of targets."""

    loss: Tensor  # scalar, fp32
    correct: Tensor | None  # scalar, where the objective has an accuracy
    outputs: Tensor  # what evaluation needs: predicted ids, or logits


def sums_of(scores: Mapping[str, LossOutput]) -> dict[str, Tensor]:
    """Return what adds up over micro-batches and ranks, as NAME/loss and NAME/correct."""
    sums = {}
    for name, score in scores.items():
        sums[f"{name}/loss"] = score.loss.detach()
        if score.correct is not None:
            sums[f"{name}/correct"] = score.correct
    return sums


def weighted_loss(scores: Mapping[str, LossOutput], weights: Tensor) -> Tensor:
    """`weights` has one number for each objective, in order."""
    return (torch.stack([score.loss for score in scores.values()]) * weights).sum()
