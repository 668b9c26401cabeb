"""AdamW, LAMB and Muon. Under ZeRO an optimizer sees flat runs of many parameters' pieces, never the parameters.

That is harmless to AdamW, which treats every number alone. LAMB and Muon look at whole matrices, and would be
silently wrong on the flat runs, so here they are told which pieces those are made of.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from bertscale.config.loop import OptimizerConfig
from bertscale.model.stack import encoder_of
from bertscale.runtime.cluster import Cluster
from bertscale.train.zero.pieces import MatrixExchange, Piece

MUON_MOMENTUM = 0.95
ADAMW_UPDATE_RMS = 0.2
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
MUON_BATCH_ELEMENTS = 2**25  # this bounds the memory for matrices that are orthogonalized together


class Optimizer(torch.optim.Optimizer):
    """Each parameter group has a `rule`. `attach` must be called before the first step."""

    def __init__(self, model: nn.Module, config: OptimizerConfig, precision: str) -> None:
        defaults = {"lr": config.lr, "betas": (config.beta1, config.beta2), "eps": config.eps}
        super().__init__(_parameter_groups(model, config), defaults)
        self._rules = {id(parameter): group["rule"] for group in self.param_groups for parameter in group["params"]}
        self._muon_dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        self._exchanges: dict[Tensor, MatrixExchange] = {}

    def attach(self, pieces: dict[Tensor, list[Piece]], parameters: dict[str, nn.Parameter], cluster: Cluster) -> None:
        """Create the state. `pieces` lists, on every rank of `cluster`, the same parameters in the same order."""
        self._pieces = pieces
        self._cluster = cluster
        for flat, members in pieces.items():
            state = self.state[flat]
            state["step"] = torch.zeros((), dtype=torch.float32, device=flat.device)
            if self._rules[id(parameters[members[0].name])] == "muon":
                state["momentum"] = torch.zeros_like(flat)
                self._exchanges[flat] = MatrixExchange(members, cluster)
            else:
                state["exp_avg"] = torch.zeros_like(flat)
                state["exp_avg_sq"] = torch.zeros_like(flat)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        updates = {"adamw": self._adamw, "lamb": self._lamb, "muon": self._muon}
        for group in self.param_groups:
            for flat in group["params"]:
                if flat.grad is not None:
                    updates[group["rule"]](flat, flat.grad, group)

    def _adamw(self, flat: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        state = self.state[flat]
        beta1, beta2 = group["betas"]
        adamw(
            params=[flat],
            grads=[grad],
            exp_avgs=[state["exp_avg"]],
            exp_avg_sqs=[state["exp_avg_sq"]],
            max_exp_avg_sqs=[],
            state_steps=[state["step"]],
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=beta1,
            beta2=beta2,
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
        )

    def _lamb(self, flat: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        """Apply AdamW's update, rescaled to the norm of each matrix (You et al., 2019)."""
        state = self.state[flat]
        beta1, beta2 = group["betas"]
        step = state["step"].add_(1).double()
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        denominator = square.div(1 - beta2**step).sqrt_().add_(group["eps"])
        denominator.mul_(1 - beta1**step)  # this corrects the mean's bias
        update = torch.div(mean, denominator, out=denominator)
        update.add_(flat, alpha=group["weight_decay"])

        weight_tables = list(_as_tables(flat, self._pieces[flat]))
        update_tables = list(_as_tables(update, self._pieces[flat]))
        squares = torch.cat([table.square().sum(1) for table in weight_tables + update_tables])
        squares = self._cluster.sum_in_place(squares.to(self._cluster.device))
        weight_norms, update_norms = squares.sqrt().to(flat.device).chunk(2)
        trust_ratios = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1.0)
        for table, ratios in zip(update_tables, trust_ratios.split(list(map(len, update_tables))), strict=True):
            table.mul_(ratios[:, None])
        flat.sub_(update, alpha=group["lr"])

    def _muon(self, flat: Tensor, grad: Tensor, group: dict[str, Any]) -> None:
        """Apply Nesterov momentum made orthogonal (Jordan et al., 2024), at about the size of AdamW's update."""
        exchange = self._exchanges[flat]
        momentum = self.state[flat]["momentum"].lerp_(grad, 1 - MUON_MOMENTUM)
        update = grad.lerp(momentum, MUON_MOMENTUM)
        matrices = exchange.to_owners(update, self._muon_dtype)
        for batch in _equal_shapes(matrices, exchange.shapes):
            batch.copy_(orthogonalize(batch))
        exchange.from_owners(matrices, update)
        _scale_to_adamw_rms(update, self._pieces[flat])
        update.add_(flat, alpha=group["weight_decay"])
        flat.sub_(update, alpha=group["lr"])


def _parameter_groups(model: nn.Module, config: OptimizerConfig) -> list[dict[str, Any]]:
    in_layers = set(encoder_of(model).layers.parameters())
    groups: dict[tuple[str, float], list[nn.Parameter]] = {}
    for parameter in sorted(model.parameters(), key=_place_in_buffer):
        if parameter.ndim == 1:  # biases and norms: no decay, and as in LAMB's own code no trust ratio
            treatment = "adamw", 0.0
        elif config.name == "muon" and parameter not in in_layers:  # embeddings and heads
            treatment = "adamw", config.weight_decay
        else:
            treatment = config.name, config.weight_decay
        groups.setdefault(treatment, []).append(parameter)
    return [{"params": members, "rule": rule, "weight_decay": decay} for (rule, decay), members in groups.items()]


def _place_in_buffer(parameter: nn.Parameter) -> tuple[bool, bool, torch.Size]:
    """Equal shapes are made neighbours, to be updated together. Odd sizes come last, so that the rest stay aligned."""
    size = parameter.numel()
    return size % 8 > 0, size % 64 > 0, parameter.shape


def _scale_to_adamw_rms(update: Tensor, pieces: list[Piece]) -> None:
    """The entries of an orthogonal matrix have a root mean square of one over the root of its longer side."""
    held = [piece for piece in pieces if piece.size]
    for shape, run in itertools.groupby(held, lambda piece: piece.shape):
        neighbours = list(run)
        stretch = update[neighbours[0].in_flat.start : neighbours[-1].in_flat.stop]
        stretch.mul_(ADAMW_UPDATE_RMS * math.sqrt(max(shape)))


def _as_tables(flat: Tensor, pieces: list[Piece]) -> Iterator[Tensor]:
    """Yield views of `flat` that have a row for each piece, in order. Neighbours of one size share a view."""
    for (_, size), run in itertools.groupby(pieces, lambda piece: (piece.shape, piece.size)):
        starts = [piece.in_flat.start for piece in run]
        stride = starts[1] - starts[0] if len(starts) > 1 else size  # stage 3 may leave padding between pieces
        yield flat[starts[0] :].as_strided((len(starts), size), (stride if size else 0, 1))


def _equal_shapes(matrices: Tensor, shapes: list[tuple[int, ...]]) -> Iterator[Tensor]:
    """Yield views of matrices that lie end to end, as batches: [matrices, rows, columns]."""
    start = 0
    for shape, run in itertools.groupby(shapes):
        elements = math.prod(shape)
        stop = start + elements * len(list(run))
        yield from matrices[start:stop].view(-1, *shape).split(max(1, MUON_BATCH_ELEMENTS // elements))
        start = stop


def orthogonalize(matrices: Tensor) -> Tensor:
    """Take five Newton-Schulz steps, which bring every singular value that is not tiny near to 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    x = (matrices.mT if is_tall else matrices) / norms.clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.mT if is_tall else x
