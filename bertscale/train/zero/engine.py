"""DeepSpeed behind one face, the same at every ZeRO stage and precision."""

import contextlib
import gc
import io
import itertools
import logging
import math
import sys
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pydantic
import torch
from torch import Tensor, nn

from bertscale.config.loop import LoopConfig
from bertscale.errors import UserError, did_you_mean
from bertscale.model.loss import LossOutput
from bertscale.model.names import stored_parameters
from bertscale.model.stack import encoder_of
from bertscale.runtime.cluster import Cluster
from bertscale.runtime.hardware import DTYPES
from bertscale.train.job import Batch
from bertscale.train.zero import internals
from bertscale.train.zero.config import LOSS_SCALING, has_plain_passes, zero_config
from bertscale.train.zero.flat_step import FlatStep, flatten_groups
from bertscale.train.zero.optimizers import Optimizer
from bertscale.train.zero.pieces import Piece, assemble

with contextlib.redirect_stdout(io.StringIO()):  # DeepSpeed chats on standard output, where our results go
    import deepspeed
    from deepspeed.runtime.fp16.loss_scaler import DynamicLossScaler


class Update(NamedTuple):
    """What every rank knows after an optimizer step."""

    applied: bool  # False if the gradient was not finite, and the step was skipped
    grad_norm: float  # before clipping
    scalars: dict[str, np.ndarray]  # each one's value on each rank


class Engine:
    """Takes over `model`, whose fp32 weights become the master copy."""

    def __init__(
        self, model: nn.Module, config: LoopConfig, cluster: Cluster, precision: str, micro_batch: int, passes: int
    ) -> None:
        parameters = stored_parameters(model)
        weights = {name: parameter.detach() for name, parameter in parameters.items()}
        stage = config.zero.stage
        self.model = model
        self.cluster = cluster
        self._optimizer = Optimizer(model, config.optimizer, precision)
        if stage == 0 and precision != "fp32":
            # Here DeepSpeed would add up 16-bit gradients in 16 bits, so the weights stay in fp32.
            model.forward = torch.autocast(cluster.device.type, DTYPES[precision])(model.forward)
        if stage == 3:  # a layer may read its submodules' weights without calling them, so it is gathered whole
            deepspeed.utils.set_z3_leaf_modules(model, [type(encoder_of(model).layers[0])])
        settings = zero_config(config, precision, sum(map(torch.numel, weights.values())), micro_batch, passes)
        # DeepSpeed's bf16 buffers would keep autograd's nodes alive, on a stream that a CUDA graph may not touch.
        with torch.set_grad_enabled(not (stage == 1 and precision == "bf16")):
            self._engine = _initialize(model, self._optimizer, settings, config.deepspeed)
        self.flat_step = self._install_flat_step(config, precision)
        self._runs_own_passes = has_plain_passes(config, precision)
        self._zero = self._engine.optimizer
        self.scaler = self._zero.loss_scaler if precision == "fp16" else None
        if self.scaler:
            self.scaler.raise_error_at_min_scale = False  # the loop decides when to give up

        pieces = internals.find_pieces(self._zero, stage, parameters, cluster.rank)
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
            cluster.on_every_rank(lambda: self._take_exact(weights, DTYPES[precision]))

    def _install_flat_step(self, config: LoopConfig, precision: str) -> FlatStep | None:
        """Return None where DeepSpeed's own step is kept."""
        zero = self._engine.optimizer
        groups = internals.bf16_groups(zero) if config.zero.stage else flatten_groups(self._optimizer)
        if groups is None:
            return None
        scaler = _loss_scaler(LOSS_SCALING | config.deepspeed.get("fp16", {})) if precision == "fp16" else None
        communication_dtype = self._engine.communication_data_type
        flat_step = FlatStep(groups, self._optimizer, self.cluster, config.optimizer.clip, communication_dtype, scaler)
        internals.install(self._engine, flat_step)
        return flat_step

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

    def forward(self, batch: Batch, training: bool) -> dict[str, LossOutput]:
        if self._engine.module.training != training:
            self._engine.train(training)
        return self.model(batch) if self._runs_own_passes else self._engine(batch)

    @property
    def loss_factor(self) -> float:
        """What a loss must be multiplied by before its backward pass. DeepSpeed's own step takes the ranks' mean."""
        return self.flat_step.loss_scale if self.flat_step else self.cluster.size

    def backward(self, loss: Tensor) -> None:
        """Add to the step's gradient, which is the sum over all ranks and micro-batches."""
        if self.flat_step and self._runs_own_passes:
            self.flat_step.backward(loss)
            return
        self._engine.backward(loss, scale_wrt_gas=False)
        if self.flat_step:
            self.flat_step.accumulate()

    def step(self, lr: float, scalars: Mapping[str, Tensor | float]) -> Update:
        """Update the weights. The ranks exchange `scalars` along with the gradient's norm, so the host waits once."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        if self.flat_step:
            gathered = self.cluster.gather_scalars({**scalars, "grad_square": self.flat_step.reduce()})
            norm = math.sqrt(gathered["grad_square"].sum())
            self.flat_step.clip(norm)
            self._engine.step()
        else:
            self._engine.step()
            norm = math.nan if self._zero.overflow else self._engine.get_global_grad_norm()
            gathered = self.cluster.gather_scalars({**scalars, "grad_norm": norm})
            norm = gathered["grad_norm"][0]
        applied = not self._zero.overflow
        return Update(applied, float(norm) if applied else math.nan, gathered)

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


def _loss_scaler(scaling: dict[str, Any]) -> DynamicLossScaler:
    initial_scale = 2 ** scaling["initial_scale_power"]
    window = scaling["loss_scale_window"]
    return DynamicLossScaler(initial_scale, window, min_scale=1, delayed_shift=1, consecutive_hysteresis=False)


def _initialize(
    model: nn.Module, optimizer: torch.optim.Optimizer, settings: dict[str, Any], extra: dict[str, Any]
) -> Any:
    known = internals.config_words(deepspeed)
    for key in extra.keys() - known:  # DeepSpeed checks the keys inside a section, but not the sections
        raise UserError(f"deepspeed.{key} is not a key of DeepSpeed's config.{did_you_mean(key, known)}")
    internals.prepare_for_cpu(deepspeed)
    internals.share_process_group(deepspeed)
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
    except (AssertionError, ValueError) as error:
        if not extra:
            raise
        raise UserError(f"DeepSpeed refuses the deepspeed.* keys at this zero.stage and precision: {error}") from error
    finally:
        gc.unfreeze()
