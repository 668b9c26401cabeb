"""The gradient's norm in one pass, and in another its clipping, AdamW's update and the weights' copy in 16 bits."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bertscale.ops.triton import common
from bertscale.ops.triton.common import load, store

_TILES_PER_SUM = 8


def sum_of_squares(flats: list[Tensor]) -> Tensor:
    programs = [triton.cdiv(len(flat), _TILES_PER_SUM * common.TILE) for flat in flats]
    sums = flats[0].new_empty(sum(programs), dtype=torch.float64)
    for flat, part in zip(flats, sums.split(programs), strict=True):
        _sum_of_squares[(len(part),)](flat, part, len(flat), _TILES_PER_SUM, common.TILE)
    return sums.sum()


def adamw(
    master: Tensor,
    gradient: Tensor,
    state: dict[str, Tensor],
    lr: Tensor,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    square: Tensor,
    loss_scale: float,
    max_norm: float,
    working_copy: Tensor | None,
) -> None:
    factors = master.new_empty(3)
    log_betas = (math.log(beta) if beta else -1e30 for beta in (beta1, beta2))
    _count_step[(1,)](square, state["step"], factors, float(loss_scale), 1 / max_norm, *log_betas)
    _update[(triton.cdiv(len(master), common.TILE),)](
        master, gradient, state["exp_avg"], state["exp_avg_sq"], working_copy, factors, lr,
        1.0 - beta1, 1.0 - beta2, float(eps), float(weight_decay), len(master), common.TILE, num_warps=8,
    )  # fmt: skip


@triton.jit
def _sum_of_squares(Flat: tensor, Sums: tensor, size: int, TILES: constexpr, TILE: constexpr) -> None:
    total = tl.zeros([TILE], tl.float32)
    for number in range(TILES):
        at = (tl.program_id(0).to(tl.int64) * TILES + number) * TILE + tl.arange(0, TILE)
        x = load(Flat + at, at < size)
        total += x * x
    tl.store(Sums + tl.program_id(0), tl.sum(total).to(tl.float64))


@triton.jit
def _count_step(
    Square: tensor, Step: tensor, Factors: tensor,
    loss_scale: float, inverse_max_norm: float, log_beta1: float, log_beta2: float,
) -> None:  # fmt: skip
    """Leave the gradient's factor, which is 0 if the step is skipped, and the corrections of the moments' bias."""
    norm = tl.sqrt(tl.load(Square)) / loss_scale
    is_taken = norm < float("inf")
    step = tl.load(Step) + is_taken.to(tl.float32)
    tl.debug_barrier()  # every thread has read the count before one overwrites it
    tl.store(Step, step)
    factor = 1.0 / (tl.maximum((norm + 1e-6) * inverse_max_norm, 1.0) * loss_scale)
    tl.store(Factors, tl.where(is_taken, factor.to(tl.float32), 0.0))
    tl.store(Factors + 1, (1.0 - tl.exp(step.to(tl.float64) * log_beta1)).to(tl.float32))
    tl.store(Factors + 2, (1.0 - tl.exp(step.to(tl.float64) * log_beta2)).to(tl.float32))


@triton.jit
def _update(
    Master: tensor, Gradient: tensor, Mean: tensor, Square: tensor, WorkingCopy: tensor, Factors: tensor, Lr: tensor,
    mean_rate: float, square_rate: float, eps: float, weight_decay: float, size: int, TILE: constexpr,
) -> None:  # fmt: skip
    factor = tl.load(Factors)
    if factor > 0:
        at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
        inside = at < size
        gradient = load(Gradient + at, inside) * factor
        mean = load(Mean + at, inside)
        mean += mean_rate * (gradient - mean)
        square = load(Square + at, inside)
        square += square_rate * (gradient * gradient - square)
        update = mean / tl.load(Factors + 1) / (tl.sqrt(square / tl.load(Factors + 2)) + eps)
        master = load(Master + at, inside)
        master -= tl.load(Lr).to(tl.float32) * (update + weight_decay * master)
        tl.store(Mean + at, mean, inside)
        tl.store(Square + at, square, inside)
        tl.store(Master + at, master, inside)
        if WorkingCopy is not None:
            store(WorkingCopy + at, master, inside)
