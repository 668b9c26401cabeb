"""DeepSpeed behind one interface, the same at every ZeRO stage and precision."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bertscale.config.loop import LoopConfig
from bertscale.model.loss import LossOutput
from bertscale.model.names import stored_parameters
from bertscale.model.stack import encoder_of
from bertscale.runtime.cluster import Cluster
from bertscale.runtime.feed import Batch
from bertscale.runtime.hardware import DTYPES
from bertscale.train.zero import internals
from bertscale.train.zero.config import LOSS_SCALING, has_plain_passes, zero_config
from bertscale.train.zero.flat_step import FlatStep, flatten_groups
from bertscale.train.zero.optimizers import Optimizer
from bertscale.train.zero.state import ShardedState


class Update(NamedTuple):
    """Every rank knows this after an optimizer step."""

    applied: bool  # False if the gradient was not finite, and the step was skipped
    grad_norm: float  # before clipping
    scalars: dict[str, np.ndarray]  # each one's value on each rank


class Engine:
    """It takes over `model`, whose fp32 weights become the master copy. DeepSpeed never sees `teacher`."""

    def __init__(
        self,
        model: nn.Module,
        config: LoopConfig,
        cluster: Cluster,
        precision: str,
        micro_batch_size: int,
        micro_batches: int,
        teacher: nn.Module | None = None,
    ) -> None:
        stage = config.zero.stage
        parameters = stored_parameters(model)
        exact_weights = {name: parameter.detach() for name, parameter in parameters.items()}
        self.model = model
        self.teacher = teacher
        self.cluster = cluster
        self._has_plain_passes = has_plain_passes(config, precision)
        self._optimizer = Optimizer(model, config.optimizer, precision)
        if stage == 0 and precision != "fp32":
            # Here DeepSpeed would add up 16-bit gradients in 16 bits, so the weights stay in fp32.
            model.forward = torch.autocast(cluster.device.type, DTYPES[precision])(model.forward)
        if stage == 3:  # a layer may read its submodules' weights without calling them
            internals.gather_whole(model, type(encoder_of(model).layers[0]))

        num_parameters = sum(weight.numel() for weight in exact_weights.values())
        settings = zero_config(config, precision, num_parameters, micro_batch_size, micro_batches)
        self._deepspeed = internals.initialize(model, self._optimizer, settings, config.deepspeed)
        self.loss_scale = self._find_loss_scale(config) if precision == "fp16" else None
        self.flat_step = self._install_flat_step(config)

        if self.flat_step:
            pieces = self.flat_step.pieces(parameters)
        else:
            pieces = internals.find_pieces(self._deepspeed, stage, parameters, cluster.rank)
        sharing_ranks = cluster if stage else Cluster(0, 1, cluster.device)
        self._optimizer.attach(pieces, parameters, sharing_ranks)
        self.state = ShardedState(pieces, self._optimizer, sharing_ranks)
        if stage:
            cluster.on_every_rank(lambda: self.state.take_exact_weights(exact_weights, DTYPES[precision]))

    def _find_loss_scale(self, config: LoopConfig) -> internals.LossScale:
        if config.zero.stage:
            return internals.LossScale.of_engine(self._deepspeed)
        return internals.LossScale.new(LOSS_SCALING | config.deepspeed.get("fp16", {}))

    def _install_flat_step(self, config: LoopConfig) -> FlatStep | None:
        """Return None where DeepSpeed's own step is kept."""
        groups = internals.bf16_groups(self._deepspeed) if config.zero.stage else flatten_groups(self._optimizer)
        if groups is None:
            return None
        communication_dtype = internals.communication_dtype(self._deepspeed)
        flat_step = FlatStep(groups, self._optimizer, self.cluster, config.optimizer.clip, communication_dtype)
        internals.replace_optimizer(self._deepspeed, flat_step)
        return flat_step

    @property
    def loss_factor(self) -> float:
        """A loss must be multiplied by this before its backward pass."""
        if not self.flat_step:
            return self.cluster.size  # DeepSpeed takes the ranks' mean, and applies the loss scale itself
        return self.loss_scale.value if self.loss_scale else 1.0

    def forward(self, batch: Batch, training: bool) -> dict[str, LossOutput]:
        if self.model.training != training:
            self._deepspeed.train(training)
        if training and self.teacher:
            batch = self.teacher(batch)
        return self.model(batch) if self._has_plain_passes else self._deepspeed(batch)

    def backward(self, loss: Tensor) -> None:
        """Add to the step's gradient, which is the sum over all ranks and micro-batches."""
        if self.flat_step and self._has_plain_passes:
            self.flat_step.backward(loss)
            return
        self._deepspeed.backward(loss, scale_wrt_gas=False)
        if self.flat_step:
            self.flat_step.accumulate()

    def step(self, lr: float, scalars: Mapping[str, Tensor | float]) -> Update:
        """Update the weights. The ranks exchange `scalars` along with the gradient's norm, so the host waits once."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        return self._take_flat_step(self.flat_step, scalars) if self.flat_step else self._take_zero_step(scalars)

    def _take_flat_step(self, flat_step: FlatStep, scalars: Mapping[str, Tensor | float]) -> Update:
        gathered = self.cluster.gather_scalars({**scalars, "grad_square": flat_step.reduce()})
        scale = self.loss_factor
        norm = math.sqrt(gathered["grad_square"].sum()) / scale
        flat_step.clip(norm, scale)
        self._deepspeed.step()
        if self.loss_scale:
            self.loss_scale.update(flat_step.overflow)
        return Update(not flat_step.overflow, math.nan if flat_step.overflow else norm, gathered)

    def _take_zero_step(self, scalars: Mapping[str, Tensor | float]) -> Update:
        self._deepspeed.step()
        applied = not internals.has_overflowed(self._deepspeed)
        norm = self._deepspeed.get_global_grad_norm() if applied else math.nan
        gathered = self.cluster.gather_scalars({**scalars, "grad_norm": norm})
        return Update(applied, float(gathered["grad_norm"][0]), gathered)

    def close(self) -> None:
        self._deepspeed.destroy()
