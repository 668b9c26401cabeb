"""The model's CUDA branches on a CPU, with real values. A kernel from the formula stands in for flash attention.

Autograd treats the operator as it does on a GPU, since only its kernels are ours.
"""

import functools
import itertools
from contextlib import contextmanager
from unittest import mock

import torch

from bertscale.ops import attention, dispatch


@contextmanager
def cuda_branches():
    register_flash_kernels()
    with (
        mock.patch.object(attention, "_has_flash", lambda device, head_size: head_size % 8 == 0),
        mock.patch.object(dispatch, "on_cpu", lambda x: False),
    ):
        yield


def on_cuda_branches(function, *arguments, **keywords):
    """For `ranks.each`."""
    with cuda_branches():
        return function(*arguments, **keywords)


@functools.cache
def register_flash_kernels():
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")
    return library


def _forward(query, key, value, query_offsets, key_offsets, max_query, max_key, rate, *_, **options):
    """Refuses what the real kernel refuses, and what it would answer with rows that were never written."""
    for rows, offsets, longest in ((query, query_offsets, max_query), (key, key_offsets, max_key)):
        assert rows.dtype in (torch.bfloat16, torch.float16) and rows.dtype == value.dtype
        assert rows.stride(-1) == value.stride(-1) == 1
        assert offsets.dtype == torch.int32 and offsets[0] == 0 and offsets[-1] == len(rows)
        assert 0 <= offsets.diff().min() <= offsets.diff().max() <= longest
    seed = torch.randint(2**62, (2,)) if rate else torch.zeros(2, dtype=torch.int64)
    outputs = [
        (probabilities * keep) @ v
        for _, _, v, probabilities, keep in _examples(
            query, key, value, query_offsets, key_offsets, rate, seed, options
        )
    ]
    unused = torch.empty((), dtype=torch.uint64)
    return _rows(outputs, query), torch.empty(query.shape[1], len(query)), seed, unused, query.new_empty(0)


def _backward(
    grad, query, key, value, _, __, query_offsets, key_offsets, ___, ____, rate, causal, seed, *rest, **options
):
    examples = _examples(query, key, value, query_offsets, key_offsets, rate, seed, options)
    gradients = []
    for d_output, (q, k, v, probabilities, keep) in zip(_by_example(grad, query_offsets), examples, strict=True):
        d_probabilities = keep * (d_output @ v.mT)
        d_scores = probabilities * (d_probabilities - (probabilities * d_probabilities).sum(-1, keepdim=True))
        d_scores /= q.shape[-1] ** 0.5
        gradients.append((d_scores @ k, d_scores.mT @ q, (probabilities * keep).mT @ d_output))
    return tuple(_rows(parts, query) for parts in zip(*gradients, strict=True))


def _examples(query, key, value, query_offsets, key_offsets, rate, seed, options):
    """The real kernel aligns a window to the last query and the last key."""
    generator = torch.Generator().manual_seed(int(seed[0]))
    left, right = options.get("window_size_left"), options.get("window_size_right")
    parts = _by_example(query, query_offsets), _by_example(key, key_offsets), _by_example(value, key_offsets)
    for q, k, v in zip(*parts, strict=True):
        scores = q @ k.mT / q.shape[-1] ** 0.5
        if left is not None:
            ahead = torch.arange(-k.shape[1], 0) - torch.arange(-q.shape[1], 0)[:, None]
            scores[:, (ahead < -left) | (ahead > right)] = -torch.inf
        keep = (torch.rand(scores.shape, generator=generator) >= rate) / (1 - rate)
        yield q, k, v, scores.softmax(-1), keep


def _by_example(rows, offsets):
    return [rows[start:stop].transpose(0, 1).double() for start, stop in itertools.pairwise(offsets.tolist())]


def _rows(examples, like):
    return torch.cat([example.transpose(0, 1) for example in examples]).to(like.dtype).contiguous()
