"""A micro-batch as one flat run of tokens with offsets.

It is built on the host, so the model never waits for a size.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Spans(NamedTuple):
    """Where each example lies in a flat run of rows."""

    cu_seqlens: Tensor  # [examples + 1], int32
    max_length: int


class Packed(NamedTuple):
    input_ids: Tensor  # [tokens]
    token_type_ids: Tensor  # [tokens]
    position_ids: Tensor  # [tokens]
    spans: Spans
    output_indices: Tensor | None  # [outputs]: the tokens whose last hidden state is wanted, ascending; None for all
    output_spans: Spans  # where each example lies among the outputs


def pack(
    input_ids: np.ndarray, offsets: np.ndarray, first_length: np.ndarray, output_indices: np.ndarray | None
) -> Packed:
    """Return the examples as the tensors that an encoder takes.

    Example i is `input_ids[offsets[i]:offsets[i + 1]]`, and its first `first_length[i]` tokens are segment 0.
    `output_indices` must hold at least one token of every example.
    """
    offsets = offsets.astype(np.int64)
    lengths = np.diff(offsets)
    position_ids = np.arange(offsets[-1]) - np.repeat(offsets[:-1], lengths)
    output_offsets = offsets if output_indices is None else np.searchsorted(output_indices, offsets)
    return Packed(
        input_ids=as_long(input_ids),
        token_type_ids=as_long(position_ids >= np.repeat(first_length, lengths)),
        position_ids=as_long(position_ids),
        spans=_spans(offsets),
        output_indices=None if output_indices is None else as_long(output_indices),
        output_spans=_spans(output_offsets),
    )


def as_long(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.int64))


def _spans(offsets: np.ndarray) -> Spans:
    return Spans(torch.from_numpy(offsets.astype(np.int32)), int(np.diff(offsets).max()))
