"""What a step costs in arithmetic and in memory, worked out from the model's shape."""

import functools
from dataclasses import dataclass

import numpy as np
import torch

from bertscale.model.config import EncoderConfig
from bertscale.model.pretraining import PretrainingModel
from bertscale.train.job import Batch


@dataclass(frozen=True)
class Workload:
    """The sizes of some examples that their cost depends on."""

    lengths: np.ndarray  # [examples]
    outputs: np.ndarray  # [examples]: tokens read from the last layer
    masked: int  # tokens projected onto the vocabulary

    @staticmethod
    def of(batch: Batch) -> "Workload":
        tokens = batch.tokens
        examples = len(tokens.spans.cu_seqlens) - 1 - tokens.fillers
        lengths = np.diff(tokens.spans.cu_seqlens.numpy())[:examples]
        outputs = np.diff(tokens.output_spans.cu_seqlens.numpy())[:examples]
        return Workload(lengths.astype(float), outputs.astype(float), batch.num_targets().get("mlm", 0))

    @property
    def examples(self) -> int:
        return len(self.lengths)

    @property
    def tokens(self) -> float:
        return float(self.lengths.sum())


@functools.cache
def num_parameters(shape: EncoderConfig, next_sentence: bool = True) -> int:
    """Count the encoder with its pretraining heads."""
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in PretrainingModel(shape, next_sentence).parameters())


def training_flops(shape: EncoderConfig, work: Workload) -> float:
    """The matmuls that both passes need: no padding, the narrowed last layer, the sparse head, the local windows."""
    hidden = shape.hidden_size
    heads = work.masked * hidden * (hidden + shape.vocab_size) + work.examples * hidden * hidden
    # A multiply and an add, once forward and twice back.
    return 6 * heads + shape.encoder_flops(work.lengths, work.outputs)


def attention_flops(shape: EncoderConfig, work: Workload) -> float:
    """The part of `training_flops` that goes into attention scores and their products with the values."""
    return shape.attention_flops(work.lengths, work.outputs)
