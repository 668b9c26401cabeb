"""A micro-batch as one flat run of tokens with offsets.

It is built on the host, so the model never waits for a size.
"""

import math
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
    fillers: int = 0  # the examples at the end that only make the sizes round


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


def pad_to_round_sizes(tokens: Packed, max_length: int) -> Packed:
    """Add filler examples, so that the counts of tokens and of outputs take few values. It costs about 1% more tokens.

    Each filler has at least one token and one output, and no other example attends to it.
    """
    assert tokens.output_indices is not None
    offsets = tokens.spans.cu_seqlens.numpy()
    output_indices = tokens.output_indices.numpy()
    max_tokens = (len(offsets) - 1) * max_length
    multiple = max(16, 2 ** int(math.log2(max_tokens)) // 128)
    fillers = math.ceil(2 * multiple / (max_length - 1))
    extra_outputs = fillers + -(len(output_indices) + fillers) % multiple
    extra_tokens = extra_outputs + -(offsets[-1] + extra_outputs) % multiple

    lengths = _split_evenly(extra_tokens, fillers)
    positions = np.concatenate([np.arange(length) for length in lengths])
    is_output = positions < np.repeat(_split_evenly(extra_outputs, fillers), lengths)
    output_indices = np.concatenate([output_indices, offsets[-1] + np.flatnonzero(is_output)])
    offsets = np.concatenate([offsets, offsets[-1] + lengths.cumsum()])
    return Packed(
        input_ids=extended(tokens.input_ids, np.zeros(extra_tokens)),
        token_type_ids=extended(tokens.token_type_ids, np.zeros(extra_tokens)),
        position_ids=extended(tokens.position_ids, positions),
        spans=_spans(offsets)._replace(max_length=max_length),
        output_indices=as_long(output_indices),
        output_spans=_spans(np.searchsorted(output_indices, offsets))._replace(max_length=max_length),
        fillers=fillers,
    )


def _split_evenly(total: int, parts: int) -> np.ndarray:
    return total // parts + (np.arange(parts) < total % parts)


def extended(values: Tensor, more: np.ndarray) -> Tensor:
    return torch.from_numpy(np.concatenate([values.numpy(), more.astype(np.int64)]))


def as_long(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(np.int64))


def _spans(offsets: np.ndarray) -> Spans:
    return Spans(torch.from_numpy(offsets.astype(np.int32)), int(np.diff(offsets).max()))
