"""Which kernels the operations run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Kernels:
    """The default is the plain path: torch's kernels, and on a CPU those of `cpu.py`."""

    triton: bool = False  # for all but matmuls and attention
    triton_attention: bool = False
    # These make the plain path draw the dropout masks of the Triton kernels, slowly, so that the two can be compared.
    hashed_masks: bool = False
    hashed_attention_masks: bool = False

    def reference(self) -> "Kernels":
        """Return the plain kernels that, from the same seed, must give the same results as these."""
        return Kernels(hashed_masks=self.triton, hashed_attention_masks=self.triton_attention)


kernels = Kernels()  # for the whole process, since autograd has threads of its own


@contextmanager
def using(chosen: Kernels) -> Iterator[None]:
    """A backward pass belongs inside the same block as its forward pass, which activation checkpointing repeats."""
    global kernels
    before, kernels = kernels, chosen
    was_deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        yield
    finally:
        kernels = before
        if torch.are_deterministic_algorithms_enabled() and not was_deterministic:  # an error in `without_atomics`
            torch._C._set_deterministic_algorithms(False)


def on_cpu(x: Tensor) -> bool:
    """Return whether the kernels of `cpu.py` take `x`."""
    return x.is_cpu and not kernels.triton


def without_atomics(output: Tensor) -> Tensor:
    """Beside the Triton kernels, make torch take a repeatable backward pass through the operator that gave `output`."""
    if kernels.triton and output.grad_fn and not torch.are_deterministic_algorithms_enabled():
        # The public function also sets up the compiler, which takes longer than the operator.
        output.grad_fn.register_prehook(lambda _: torch._C._set_deterministic_algorithms(True))
        output.grad_fn.register_hook(lambda *_: torch._C._set_deterministic_algorithms(False))
    return output
