"""The optimizer step on flat buffers, for ZeRO stage 0 and for stage 1 in bf16.

DeepSpeed accumulates, measures and clips the gradient one parameter at a time, which is half of a step's kernel
launches, and copies it in order to reduce it. Here each of those takes a few operations for a whole parameter group.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bertscale.model import cpu_kernels
from bertscale.runtime.cluster import Cluster
from bertscale.train.zero.pieces import Piece

_NORM_ROW = 4096


@dataclass(frozen=True)
class FlatGroup:
    """A parameter group, laid end to end."""

    parameters: list[nn.Parameter]
    weights: Tensor  # the parameters are views of this, which may end in padding
    gradient: Tensor  # as long as `weights`, in fp32
    master: Tensor  # the fp32 weights that this rank updates: `weights` itself, or a copy of this rank's partition

    @property
    def is_partitioned(self) -> bool:
        return self.master is not self.weights


def flatten_groups(optimizer: torch.optim.Optimizer) -> list[FlatGroup]:
    """Lay out fp32 parameters as ZeRO does, with no partitions, and make `optimizer` update the flat tensors."""
    groups = []
    for group in optimizer.param_groups:
        parameters = group["params"]
        weights = nn.utils.parameters_to_vector(parameters).detach()
        for parameter, view in zip(parameters, _views(weights, parameters), strict=True):
            parameter.data = view
        group["params"] = [weights]
        groups.append(FlatGroup(parameters, weights, torch.zeros_like(weights), master=weights))
    return groups


class FlatStep:
    """Takes the place of the optimizer in DeepSpeed's engine, which calls `step` and `zero_grad`.

    Before that, call `backward` or `accumulate` for each micro-batch, and then `reduce` and `clip`.
    """

    def __init__(
        self,
        groups: list[FlatGroup],
        optimizer: torch.optim.Optimizer,
        cluster: Cluster,
        max_norm: float,
        communication_dtype: torch.dtype,
    ) -> None:
        self.groups = groups
        self.param_groups = optimizer.param_groups
        self.overflow = False
        self._optimizer = optimizer
        self._cluster = cluster
        self._max_norm = max_norm or math.inf
        self._communication_dtype = communication_dtype
        self._parameters = [parameter for group in groups for parameter in group.parameters]
        self._gradient_views = [_views(group.gradient, group.parameters) for group in groups]
        self.is_empty = True  # the buffers then hold an earlier step's gradient
        for group in groups:
            group.master.grad = cluster.partition(group.gradient) if group.is_partitioned else group.gradient

    def pieces(self, parameters: dict[str, nn.Parameter]) -> dict[Tensor, list[Piece]]:
        """For each fp32 tensor that the optimizer updates on this rank, return the parameters that it is made of."""
        names = {id(parameter): name for name, parameter in parameters.items()}
        return {group.master: list(_pieces(group, names, self._cluster.rank)) for group in self.groups}

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass and accumulate its gradient, without the detour through each parameter's `.grad`."""
        self._add(torch.autograd.grad(loss, self._parameters, allow_unused=True))

    def accumulate(self) -> None:
        """Accumulate the gradient of a backward pass that DeepSpeed ran."""
        self._add([parameter.grad for parameter in self._parameters])
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def _add(self, all_grads: Sequence[Tensor | None]) -> None:
        start = 0
        for group, views in zip(self.groups, self._gradient_views, strict=True):
            stop = start + len(group.parameters)
            pairs = zip(group.parameters, all_grads[start:stop], strict=True)
            grads = [torch.zeros_like(parameter) if grad is None else grad for parameter, grad in pairs]
            start = stop
            if self.is_empty:  # overwriting spares a pass that would zero the buffer
                torch._foreach_copy_(views, grads)
            elif grads[0].dtype == torch.float32:
                torch._foreach_add_(views, grads)
            elif cpu_kernels.on_cpu(group.gradient):
                _add_in_stretches(views, grads)
            else:  # with two types, `_foreach_add_` launches a kernel for each tensor
                joined = torch._utils._flatten_dense_tensors(grads)
                group.gradient[: len(joined)].add_(joined)
        self.is_empty = False

    def reduce(self) -> Tensor:
        """Add up the ranks' gradients. Return this rank's term of the squared norm, which is a sum over the ranks."""
        row_norms = []
        for group in self.groups:
            assert group.master.grad is not None
            if self._cluster.size > 1:
                self._reduce_group(group)
            row_norms += _row_norms(group.master.grad)
        square = torch.cat(row_norms).double().square().sum()
        copies = 1 if self.groups[0].is_partitioned else self._cluster.size
        return square / copies

    def _reduce_group(self, group: FlatGroup) -> None:
        sent = group.gradient.to(self._communication_dtype)  # not a copy, unless the user asked for 16 bits
        if group.is_partitioned:
            self._cluster.reduce_scatter(sent)
        else:
            self._cluster.sum_in_place(sent)
        if sent is not group.gradient:
            group.gradient.copy_(sent)

    def clip(self, norm: float, loss_scale: float) -> None:
        """Unscale and clip the gradient, or note that it is not finite and that the step must be skipped."""
        self.overflow = not math.isfinite(norm)
        factor = min(1.0, self._max_norm / (norm + 1e-6)) / loss_scale
        if not self.overflow and factor != 1:
            for group in self.groups:
                assert group.master.grad is not None
                group.master.grad.mul_(factor)

    @torch.no_grad()
    def step(self) -> None:
        self.is_empty = True
        if self.overflow:
            return
        self._optimizer.step()
        for group in self.groups:
            if group.is_partitioned:
                self._cluster.partition(group.weights).copy_(group.master)
                self._cluster.all_gather(group.weights)

    def zero_grad(self) -> None:
        """Nothing is left to clear: the next step's first micro-batch overwrites the buffers."""

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """The engine announces this at stage 1. Here a step ends when `reduce` is called."""


def _pieces(group: FlatGroup, names: dict[int, str], rank: int) -> Iterator[Piece]:
    """The parameters are laid end to end, and that is cut into equal partitions."""
    partition_start = rank * len(group.master) if group.is_partitioned else 0
    offset = -partition_start  # where the next parameter starts, counted from the start of the partition
    for parameter in group.parameters:
        name = names[id(parameter)]
        start = max(offset, 0)
        size = min(offset + parameter.numel(), len(group.master)) - start
        if size > 0:
            yield Piece.at(name, parameter.shape, in_parameter=start - offset, in_flat=start, size=size)
        else:
            yield Piece.at(name, parameter.shape, size=0)
        offset += parameter.numel()


def _views(flat: Tensor, parameters: list[nn.Parameter]) -> list[Tensor]:
    sizes = [parameter.numel() for parameter in parameters]
    parts = flat[: sum(sizes)].split(sizes)
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]


def _add_in_stretches(totals: list[Tensor], grads: list[Tensor]) -> None:
    """To add 16-bit numbers to fp32 ones, a CPU first copies them all into fp32. This keeps that copy in its cache."""
    for total, grad in zip(totals, grads, strict=True):
        sums = total.view(-1).split(cpu_kernels.CACHED_ELEMENTS)
        terms = grad.reshape(-1).split(cpu_kernels.CACHED_ELEMENTS)
        torch._foreach_add_(sums, terms)


def _row_norms(flat: Tensor) -> list[Tensor]:
    """Return the norms of short stretches. A CPU's fp32 norm of a hundred million numbers is off by a percent."""
    tail = len(flat) % _NORM_ROW
    rows = flat[: len(flat) - tail].view(-1, _NORM_ROW)
    rest = flat[len(flat) - tail :].view(1, tail)
    return [torch.linalg.vector_norm(table, dim=1) for table in (rows, rest)]
