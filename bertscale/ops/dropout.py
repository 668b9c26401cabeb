"""Dropout, and the hash that decides the masks of the Triton kernels.

Every mask follows from torch's generator, so seeding that, or restoring it to repeat a layer, governs them all.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from bertscale.ops import cpu, dispatch

HASH_LEVELS = 2**24


class Mask(NamedTuple):
    """An element is kept if the hash of the seed, its row and its column is at least `threshold`."""

    seed: Tensor | None  # two int32 words on the device, so that each replay of a CUDA graph has new ones
    threshold: int  # of `HASH_LEVELS`; with 0 there is no dropout, and no seed

    @staticmethod
    def draw(rate: float, device: torch.device) -> "Mask":
        threshold = round(rate * HASH_LEVELS)
        return Mask(torch.randint(2**31 - 1, (2,), dtype=torch.int32, device=device) if threshold else None, threshold)

    def apply(self, x: Tensor, rows: Tensor) -> Tensor:
        """Drop from `x` as `triton/common.py` does. `rows` numbers its rows, and has one dimension fewer."""
        if self.seed is None:
            return x
        keys = _scramble(_scramble(rows.int() ^ self.seed[0], 16, 0x21F0AAAD), 15, 0x735A2D97) ^ self.seed[1]
        counters = keys[..., None] + torch.arange(x.shape[-1], dtype=torch.int32, device=x.device) * 0x61C88647
        hashes = _scramble(_scramble(counters, 15, 0x735A2D97), 14, 0x21F0AAAD)
        return torch.where(_shift(hashes, 8) >= self.threshold, x * (HASH_LEVELS / (HASH_LEVELS - self.threshold)), 0)


def _scramble(words: Tensor, bits: int, factor: int) -> Tensor:
    return (words ^ _shift(words, bits)) * factor


def _shift(words: Tensor, bits: int) -> Tensor:
    """Shift right as if the words had no sign."""
    return (words >> bits) & (2 ** (32 - bits) - 1)


def dropout(x: Tensor, rate: float) -> Tensor:
    """`x` is [rows, width]."""
    if rate == 0:
        return x
    if dispatch.kernels.triton:
        from bertscale.ops.triton.activation import Activation

        return Activation.apply(x, None, "identity", False, Mask.draw(rate, x.device))
    if dispatch.kernels.hashed_masks:
        return Mask.draw(rate, x.device).apply(x, torch.arange(len(x), device=x.device))
    if dispatch.on_cpu(x):
        return cpu.Dropout.apply(x, rate, cpu.next_seed())
    return torch.dropout(x, rate, train=True)
