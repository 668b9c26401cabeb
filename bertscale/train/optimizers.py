"""AdamW, LAMB and Muon. Under ZeRO an optimizer sees flat runs of many parameters' pieces, never the parameters.

That is harmless to AdamW, which treats every number alone. LAMB and Muon look at whole matrices, and would be
silently wrong on the flat runs, so here they are told which pieces those are made of.
"""

import math
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from bertscale.config.loop import OptimizerConfig
from bertscale.model.stack import encoder_of
from bertscale.train.cluster import Cluster

MUON_MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


class Piece(NamedTuple):
    """The part of one parameter that this rank owns, which may be empty."""

    name: str
    shape: tuple[int, ...]  # of the whole parameter
    in_parameter: slice  # of the flattened parameter
    in_flat: slice  # of the flattened tensor that the optimizer sees


class Optimizer(torch.optim.Optimizer):
    """Each parameter group has a `rule`. `attach` must be called before the first step."""

    def __init__(self, model: nn.Module, config: OptimizerConfig, precision: str) -> None:
        in_layers = set(encoder_of(model).layers.parameters())

        def treatment(parameter: nn.Parameter) -> tuple[str, float]:
            if parameter.ndim == 1:  # biases and norms: no decay, and as in LAMB's own code no trust ratio
                return "adamw", 0.0
            is_embedding_or_head = parameter not in in_layers
            return "adamw" if config.name == "muon" and is_embedding_or_head else config.name, config.weight_decay

        groups: dict[tuple[str, float], list[nn.Parameter]] = {}
        for parameter in model.parameters():
            groups.setdefault(treatment(parameter), []).append(parameter)
        super().__init__(
            [{"params": members, "rule": rule, "weight_decay": decay} for (rule, decay), members in groups.items()],
            {"lr": config.lr, "betas": (config.beta1, config.beta2), "eps": config.eps},
        )
        self._rules = {id(parameter): rule for (rule, _), members in groups.items() for parameter in members}
        self._muon_dtype = torch.bfloat16 if precision == "bf16" else torch.float32

    def attach(self, pieces: dict[Tensor, list[Piece]], parameters: dict[str, nn.Parameter], cluster: Cluster) -> None:
        """`pieces` lists, on every rank of `cluster`, the same parameters in the same order."""
        self._pieces, self._cluster = pieces, cluster
        everything = [piece for members in pieces.values() for piece in members]
        is_whole = [piece.in_flat.stop - piece.in_flat.start == math.prod(piece.shape) for piece in everything]
        self._split = {
            piece.name for piece, owners in zip(everything, cluster.sum(is_whole).tolist(), strict=True) if not owners
        }
        for flat, members in pieces.items():
            is_muon = self._rules[id(parameters[members[0].name])] == "muon"
            self.state[flat] = {
                moment: torch.zeros_like(flat) for moment in (["momentum"] if is_muon else ["exp_avg", "exp_avg_sq"])
            }
            self.state[flat]["step"] = torch.zeros((), dtype=torch.float32, device=flat.device)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            flats = [flat for flat in group["params"] if flat.grad is not None]
            if group["rule"] == "adamw":
                self._adamw(flats, group)
            else:
                for flat in flats:
                    update = self._lamb(flat, group) if group["rule"] == "lamb" else self._muon(flat, group)
                    flat.sub_(update, alpha=group["lr"])

    def _adamw(self, flats: list[Tensor], group: dict[str, Any]) -> None:
        means, squares, steps = ([self.state[flat][key] for flat in flats] for key in ("exp_avg", "exp_avg_sq", "step"))
        settings = {key: group[key] for key in ("lr", "weight_decay", "eps")} | dict(
            zip(("beta1", "beta2"), group["betas"], strict=True)
        )
        adamw(
            flats,
            [_grad(flat) for flat in flats],
            means,
            squares,
            [],
            steps,
            fused=True,
            amsgrad=False,
            maximize=False,
            **settings,
        )

    def _lamb(self, flat: Tensor, group: dict[str, Any]) -> Tensor:
        """AdamW's update, rescaled to the norm of each matrix (You et al., 2019)."""
        state, grad, (beta1, beta2) = self.state[flat], _grad(flat), group["betas"]
        step = state["step"].add_(1).double()
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        square = state["exp_avg_sq"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        update = square.div(1 - beta2**step).sqrt_().add_(group["eps"]).mul_(1 - beta1**step)
        update = torch.div(mean, update, out=update).add_(flat, alpha=group["weight_decay"])

        weights, updates = ([x.view(-1)[piece.in_flat] for piece in self._pieces[flat]] for x in (flat, update))
        squares = torch.stack([x.square().sum() for x in weights + updates]).to(self._cluster.device)
        weight_norms, update_norms = self._cluster.sum_in_place(squares).sqrt().to(flat.device).chunk(2)
        ratios = torch.where((weight_norms > 0) & (update_norms > 0), weight_norms / update_norms, 1.0)
        for part, ratio in zip(updates, ratios, strict=True):
            part.mul_(ratio)
        return update

    def _muon(self, flat: Tensor, group: dict[str, Any]) -> Tensor:
        """Nesterov momentum made orthogonal (Jordan et al., 2024), at about the size of AdamW's update."""
        momentum = self.state[flat]["momentum"].lerp_(_grad(flat), 1 - MUON_MOMENTUM)
        update = _grad(flat).lerp(momentum, MUON_MOMENTUM)
        for piece, matrix in self._matrices(self._pieces[flat], update.view(-1)):
            orthogonal = _orthogonalize(matrix.to(self._muon_dtype)).reshape(-1)[piece.in_parameter]
            update.view(-1)[piece.in_flat].copy_(orthogonal).mul_(0.2 * math.sqrt(max(piece.shape)))
        return update.add_(flat, alpha=group["weight_decay"])

    def _matrices(self, pieces: list[Piece], flat: Tensor) -> Iterator[tuple[Piece, Tensor]]:
        """The whole of each matrix that this rank has a part of.

        Shared ones are assembled first, or each rank would wait for the work of the one before it. At stages 1 and 2 a
        rank shares at most two. At stage 3 it shares all, and could not hold them all at once.
        """
        held: deque[tuple[Piece, Tensor]] = deque()
        for piece in (piece for piece in pieces if piece.name in self._split):
            matrix = assemble(piece, flat[piece.in_flat], self._cluster)
            if len(flat[piece.in_flat]):
                held.append((piece, matrix))
            if len(held) > 2:
                yield held.popleft()
        yield from held
        for piece in pieces:
            if piece.name not in self._split and len(mine := flat[piece.in_flat]):
                yield piece, mine.view(piece.shape).to(self._cluster.device)


def assemble(piece: Piece, mine: Tensor, cluster: Cluster) -> Tensor:
    """A whole fp32 tensor from every rank's piece of it, bit for bit."""
    whole = torch.zeros(piece.shape, dtype=torch.float32, device=cluster.device)
    whole.view(-1)[piece.in_parameter] = mine
    cluster.sum_in_place(whole.view(torch.int32))  # as integers, since -0.0 + 0.0 is 0.0
    return whole


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value that is not tiny near to 1."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=1e-7)
    a, b, c = NEWTON_SCHULZ
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


def _grad(flat: Tensor) -> Tensor:
    assert flat.grad is not None
    return flat.grad
