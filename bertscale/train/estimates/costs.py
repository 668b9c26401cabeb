"""The arithmetic of a step, worked out from the sizes of the model and of the examples."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from bertscale.model.packing import Batch
from bertscale.train.job import Job

FORWARD_SHARE = 1 / 3  # of the work of both passes. A teacher makes only the forward one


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
    """Count the matmuls of both passes and of any teacher, without padding, unused outputs and what a window hides."""
    in_heads = sum(work.targets[name] * objective.head_weights for name, objective in job.objectives.items())
    # Each weight takes a multiply and an add, once forward and twice back.
    return job.encoder_config.encoder_flops(work.lengths, work.outputs) + 6 * in_heads + _teacher_flops(job, work)


def attention_flops(job: Job, work: Workload) -> float:
    """Count the part of `training_flops` that goes into attention."""
    in_teacher = job.teacher.encoder_config.attention_flops(work.lengths, work.outputs) if job.teacher else 0.0
    return job.encoder_config.attention_flops(work.lengths, work.outputs) + FORWARD_SHARE * in_teacher


def _teacher_flops(job: Job, work: Workload) -> float:
    teacher = job.teacher
    if teacher is None:
        return 0.0
    in_head = work.targets[teacher.objective] * teacher.head_weights
    return FORWARD_SHARE * (teacher.encoder_config.encoder_flops(work.lengths, work.outputs) + 6 * in_head)
