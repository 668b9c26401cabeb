"""The arithmetic of a step, worked out from the sizes of the model and of the examples."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from bertscale.runtime.feed import Batch
from bertscale.train.job import Job


@dataclass(frozen=True)
class Workload:
    """It holds the sizes of some examples that their cost depends on."""

    lengths: np.ndarray  # [examples]
    outputs: np.ndarray  # [examples]: the tokens whose last hidden state is used
    targets: dict[str, int]  # by objective

    @staticmethod
    def of(batch: Batch) -> "Workload":
        lengths = np.diff(batch.tokens.spans.cu_seqlens.numpy())
        outputs = np.diff(batch.tokens.output_spans.cu_seqlens.numpy())
        return Workload(lengths.astype(float), outputs.astype(float), batch.num_targets())

    @property
    def examples(self) -> int:
        return len(self.lengths)

    @property
    def tokens(self) -> float:
        return float(self.lengths.sum())


def count_parameters(build_model: Callable[[], nn.Module]) -> int:
    """The model is built with no memory behind it."""
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in build_model().parameters())


def training_flops(job: Job, work: Workload) -> float:
    """Count the matmuls that both passes need. Padding, unused outputs and what a window hides are left out."""
    in_heads = sum(work.targets[name] * objective.head_weights for name, objective in job.objectives.items())
    # Each weight takes a multiply and an add, once forward and twice back.
    return job.encoder_config.encoder_flops(work.lengths, work.outputs) + 6 * in_heads
