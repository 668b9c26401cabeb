"""Rotary position embeddings (Su et al., 2021). Dimension i of a head turns together with i + head size / 2."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bertscale.ops import dispatch


class Rotation(NamedTuple):
    """Each is [tokens, head size], in fp32."""

    cos: Tensor
    signed_sin: Tensor  # negated in the first half

    @staticmethod
    def at(positions: Tensor, max_length: int, head_size: int, theta: float) -> "Rotation":
        frequencies = 1 / theta ** (torch.arange(0, head_size, 2, device=positions.device) / head_size)
        angles = torch.arange(max_length, device=positions.device)[:, None] * frequencies  # [length, head size / 2]
        cos = angles.cos()
        sin = angles.sin()
        return Rotation(torch.cat([cos, cos], -1)[positions], torch.cat([-sin, sin], -1)[positions])


def rotate(projected: Tensor, rotation: Rotation) -> Tensor:
    """Turn the queries and keys in `projected`, which is [tokens, 3, heads, head size], and is overwritten."""
    return _Rotate.apply(projected, *rotation)


class _Rotate(torch.autograd.Function):
    """Nothing else reads the projection or its gradient, so autograd is not told that they are overwritten.

    If it were, it would copy them, since they are views.
    """

    @staticmethod
    def forward(ctx: Any, projected: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, signed_sin)
        return _turn(projected.detach().contiguous(), cos, signed_sin, direction=1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, signed_sin = ctx.saved_tensors
        return _turn(grad.contiguous(), cos, signed_sin, direction=-1), None, None


def _turn(projected: Tensor, cos: Tensor, signed_sin: Tensor, direction: int) -> Tensor:
    if dispatch.kernels.triton:
        from bertscale.ops.triton import rotary

        rotary.turn(projected, cos, signed_sin, direction)
        return projected
    cos, signed_sin = (table.to(projected.dtype)[:, None, None, :] for table in (cos, signed_sin))
    turned = projected[:, :2]
    swapped = turned.roll(turned.shape[-1] // 2, -1)
    turned.mul_(cos).addcmul_(swapped, signed_sin, value=direction)
    return projected
