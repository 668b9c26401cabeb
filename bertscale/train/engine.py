"""DeepSpeed behind one face, the same at every ZeRO stage and precision."""

import contextlib
import gc
import io
import itertools
import logging
import math
import sys
import warnings
from collections.abc import Callable
from typing import Any

import pydantic
import torch
from torch import Tensor, nn

from bertscale.config.loop import LoopConfig
from bertscale.errors import UserError, did_you_mean
from bertscale.model.names import stored_parameters
from bertscale.model.score import Score
from bertscale.train import partitions
from bertscale.train.cluster import Cluster
from bertscale.train.hardware import DTYPES
from bertscale.train.job import Batch
from bertscale.train.optimizers import Optimizer, Piece, assemble
from bertscale.train.zero_config import LOSS_SCALING, zero_config

with contextlib.redirect_stdout(io.StringIO()):  # DeepSpeed chats on standard output, where our results go
    import deepspeed
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler


ReadNorm = Callable[[Tensor | float], float]  # brings the gradient's norm, before clipping, from the device


class Engine:
    """Takes over `model`, whose fp32 weights become the master copy."""

    def __init__(
        self, model: nn.Module, config: LoopConfig, cluster: Cluster, precision: str, micro_batch: int, passes: int
    ) -> None:
        parameters = stored_parameters(model)
        weights = {name: parameter.detach() for name, parameter in parameters.items()}
        self.cluster, stage = cluster, config.zero.stage
        self._optimizer = Optimizer(model, config.optimizer, precision)
        if stage == 0 and precision != "fp32":
            # Here DeepSpeed would add up 16-bit gradients in 16 bits, so the weights stay in fp32.
            model.forward = torch.autocast(cluster.device.type, DTYPES[precision])(model.forward)
        settings = zero_config(config, precision, sum(map(torch.numel, weights.values())), micro_batch, passes)
        self._engine = _initialize(model, self._optimizer, settings, config.deepspeed)
        scaling = LOSS_SCALING | config.deepspeed.get("fp16", {}) if precision == "fp16" else None
        self._plain = Unpartitioned(self._optimizer, config.optimizer.clip, scaling) if stage == 0 else None
        self._zero = self._plain or self._engine.optimizer
        self.scaler = self._zero.loss_scaler if precision == "fp16" else None
        if self.scaler:
            self.scaler.raise_error_at_min_scale = False  # the loop decides when to give up

        pieces = partitions.find_pieces(self._zero, stage, parameters, cluster.rank)
        self._spread_over = cluster if stage else Cluster(0, 1, cluster.device)
        self._optimizer.attach(pieces, parameters, self._spread_over)
        # This rank's part of every fp32 tensor that a checkpoint holds: NAME for weights, MOMENT/NAME for the rest.
        self._parts: dict[str, tuple[Piece, Tensor]] = {}
        for flat, members in pieces.items():
            moments = {f"{key}/": value for key, value in self._optimizer.state[flat].items() if key != "step"}
            for (prefix, tensor), piece in itertools.product(({"": flat} | moments).items(), members):
                self._parts[prefix + piece.name] = piece, tensor.detach().view(-1)[piece.in_flat]
        self.shapes = {key: self._parts[key][0].shape for key in sorted(self._parts)}
        if stage:
            cluster.on_each(lambda: self._take_exact(weights, DTYPES[precision]))

    def _take_exact(self, weights: dict[str, Tensor], dtype: torch.dtype) -> None:
        """DeepSpeed made its master copy from rounded weights. Finding those proves that we read its layout right."""
        for name, weight in weights.items():
            piece, mine = self._parts[name]
            if not mine.cpu().to(dtype).equal(weight.view(-1)[piece.in_parameter].to(dtype)):
                raise UserError(
                    f"DeepSpeed does not hold {name} where bertscale expects it, so checkpoints would be wrong. "
                    "Remove the deepspeed.* key that changes ZeRO's layout, such as round_robin_gradients; or check "
                    "that init= has the same finite weights on every node."
                )
            self.assign(name, weight)

    def forward(self, batch: Batch, training: bool) -> dict[str, Score]:
        if self._engine.module.training != training:
            self._engine.train(training)
        return self._engine(batch)

    def backward(self, loss: Tensor) -> None:
        """Add to the step's gradient, which is the sum over all ranks and passes."""
        scale = self._plain.loss_scale if self._plain else 1.0
        scale *= self.cluster.size  # DeepSpeed takes the ranks' mean
        self._engine.backward(loss * scale, scale_wrt_gas=False)

    def step(self, lr: float, read_norm: ReadNorm) -> bool:
        """False if the gradient was not finite, and the step was skipped. Calls `read_norm` once, on every rank."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        if self._plain:
            self._plain.read_norm = read_norm
        self._engine.step()
        if not self._plain:
            read_norm(math.nan if self._zero.overflow else self._engine.get_global_grad_norm())
        return not self._zero.overflow

    def gather(self, key: str) -> Tensor:
        """One of the tensors in `shapes`, whole. Every rank must call this, in the same order."""
        return assemble(*self._parts[key], self._spread_over)

    def assign(self, key: str, whole: Tensor) -> None:
        """Take this rank's part of a tensor. The working copy of a weight is not touched."""
        piece, mine = self._parts[key]
        mine.copy_(whole.view(-1)[piece.in_parameter])

    def set_updates(self, count: int) -> None:
        """How many steps the optimizer has taken, which its bias correction goes by."""
        for state in self._optimizer.state.values():
            state["step"].fill_(count)

    def close(self) -> None:
        self._engine.destroy()


class Unpartitioned:
    """What ZeRO does before an update, for stage 0, where DeepSpeed reports no norm and applies a NaN step."""

    read_norm: ReadNorm

    def __init__(self, optimizer: torch.optim.Optimizer, clip: float, scaling: dict[str, Any] | None) -> None:
        self.overflow, self._clip = False, clip or math.inf
        self.loss_scaler = None
        if scaling:
            initial, window = 2 ** scaling["initial_scale_power"], scaling["loss_scale_window"]
            self.loss_scaler = DynamicLossScaler(
                initial, window, min_scale=1, delayed_shift=1, consecutive_hysteresis=False
            )
        optimizer.register_step_pre_hook(self._prepare)

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.cur_scale if self.loss_scaler else 1.0

    def _prepare(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        grads = [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
        norm = self.read_norm(torch.nn.utils.get_total_norm(grads).double() / self.loss_scale)
        self.overflow = not math.isfinite(norm)
        if self.overflow:
            optimizer.zero_grad()  # an optimizer passes over a parameter with no gradient
        elif (factor := min(1.0, self._clip / (norm + 1e-6)) / self.loss_scale) != 1:
            torch._foreach_mul_(grads, factor)
        if self.loss_scaler:
            self.loss_scaler.update_scale(self.overflow)


def _initialize(
    model: nn.Module, optimizer: torch.optim.Optimizer, settings: dict[str, Any], extra: dict[str, Any]
) -> Any:
    known = partitions.config_words(deepspeed)
    for key in extra.keys() - known:  # DeepSpeed checks the keys inside a section, but not the sections
        raise UserError(f"deepspeed.{key} is not a key of DeepSpeed's config.{did_you_mean(key, known)}")
    partitions.prepare_for_cpu(deepspeed)
    warnings.filterwarnings("ignore", "`torch.distributed.*` is deprecated")  # DeepSpeed's calls, not the user's
    logger = logging.getLogger("DeepSpeed")
    logger.handlers = [logging.StreamHandler(sys.stderr)]
    logger.setLevel(logging.INFO if extra else logging.ERROR)  # extra keys may well ask for its timers or profiler
    gc.freeze()  # DeepSpeed collects garbage a dozen times as it starts, for seconds unless the imports are exempt
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            return deepspeed.initialize(model=model, optimizer=optimizer, config=settings)[0]
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise UserError(f"DeepSpeed refuses its key {'.'.join(map(str, first['loc']))}: {first['msg']}.") from error
    finally:
        gc.unfreeze()
