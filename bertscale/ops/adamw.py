"""Measuring and clipping a flat gradient, and AdamW's update. The host learns nothing, so it waits for nothing."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adamw import adamw as torch_adamw

from bertscale.ops import dispatch

_NORM_ROW = 4096


def sum_of_squares(flats: list[Tensor]) -> Tensor:
    """Return it in fp64. Short stretches go first: a CPU's fp32 norm of a hundred million numbers is off by 1%."""
    if dispatch.kernels.triton:
        from bertscale.ops.triton import adamw

        return adamw.sum_of_squares(flats)
    norms = []
    for flat in flats:
        rows, rest = flat.split([len(flat) - len(flat) % _NORM_ROW, len(flat) % _NORM_ROW])
        norms += [torch.linalg.vector_norm(table, dim=1) for table in (rows.view(-1, _NORM_ROW), rest[None])]
    return torch.cat(norms).double().square().sum()


@dataclass(frozen=True)
class Clipping:
    """What must still be done to a step's gradient: unscale it, clip it, or skip the step if it is not finite."""

    square: Tensor  # the whole gradient's squared norm, over all ranks and with the loss scale
    loss_scale: float
    max_norm: float  # may be infinite

    @functools.cached_property
    def divisor_and_skip(self) -> tuple[Tensor, Tensor]:
        """What the gradient is divided by, and 1 if the step is skipped, or else 0. Both are in fp32."""
        scaled_norm = self.square.sqrt().float()
        divisor = ((scaled_norm + 1e-6 * self.loss_scale) / self.max_norm).clamp(min=self.loss_scale)
        return divisor, torch.where(scaled_norm < math.inf, 0.0, 1.0)


class AdamW(NamedTuple):
    lr: Tensor  # a scalar on the device
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


def adamw(
    master: Tensor,
    gradient: Tensor,
    state: dict[str, Tensor],
    settings: AdamW,
    clipping: Clipping | None,
    working_copy: Tensor | None,
) -> None:
    """Update the fp32 weights, any copy of them in 16 bits, and `step`, `exp_avg` and `exp_avg_sq` in `state`."""
    if dispatch.kernels.triton and clipping:
        from bertscale.ops.triton import adamw

        adamw.adamw(
            master, gradient, state, *settings, clipping.square, clipping.loss_scale, clipping.max_norm, working_copy
        )
        return
    divisor, skip = clipping.divisor_and_skip if clipping else (None, None)
    torch_adamw(
        params=[master],
        grads=[gradient],
        exp_avgs=[state["exp_avg"]],
        exp_avg_sqs=[state["exp_avg_sq"]],
        max_exp_avg_sqs=[],
        state_steps=[state["step"]],
        grad_scale=divisor,
        found_inf=skip,
        fused=True,
        amsgrad=False,
        maximize=False,
        lr=settings.lr.float(),
        beta1=settings.beta1,
        beta2=settings.beta2,
        eps=settings.eps,
        weight_decay=settings.weight_decay,
    )
    if working_copy is not None:
        working_copy.copy_(master)
