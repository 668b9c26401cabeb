"""Rotary positions, in place on the queries and keys of [tokens, 3, heads, head size]."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from bertscale.ops.triton.common import load, store, tile


def turn(projected: Tensor, cos: Tensor, signed_sin: Tensor, direction: int) -> None:
    num_tokens, _, num_heads, head_size = projected.shape
    rows, columns = tile(head_size)
    num_turned = num_tokens * 2 * num_heads
    _rotate[(triton.cdiv(num_turned, rows),)](
        projected, cos, signed_sin, num_turned, direction, num_heads, head_size // 2, rows, columns // 2
    )


@triton.jit(do_not_specialize=["num_turned"])
def _rotate(
    Projected: tensor, Cos: tensor, SignedSin: tensor, num_turned: int,
    DIRECTION: constexpr, HEADS: constexpr, HALF: constexpr, ROWS: constexpr, COLUMNS: constexpr,
) -> None:  # fmt: skip
    """A row is one head of one token's query or key."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (rows < num_turned) & (columns < HALF)
    tokens = (rows // (2 * HEADS)).to(tl.int64)
    cos = load(Cos + tokens * 2 * HALF + HALF + columns, inside)
    sin = load(SignedSin + tokens * 2 * HALF + HALF + columns, inside) * DIRECTION
    Projected += (tokens * 3 * HEADS + rows % (2 * HEADS)) * 2 * HALF + columns
    first = load(Projected, inside)
    second = load(Projected + HALF, inside)
    store(Projected, first * cos - second * sin, inside)
    store(Projected + HALF, second * cos + first * sin, inside)
