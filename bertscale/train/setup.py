"""Making a job's model and engine on this cluster, new or from a checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bertscale.config.loop import LoopConfig
from bertscale.model.pretraining import PretrainingModel
from bertscale.model.stack import encoder_of
from bertscale.train import hardware, saving
from bertscale.train.checkpoint import Progress
from bertscale.train.cluster import Cluster
from bertscale.train.engine import Engine
from bertscale.train.feed import num_passes
from bertscale.train.job import Job
from bertscale.train.memory import choose_micro_batch_sizes

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    engine: Engine
    num_parameters: int
    precision: str
    stage: int
    micro_batch_sizes: list[int]  # by phase
    passes: list[int]  # a step, by phase
    peak_flops: float | None  # of the whole cluster

    def facts(self) -> dict[str, Any]:
        cluster = self.engine.cluster
        return {
            "parameters": self.num_parameters,
            "ranks": cluster.size,
            "device": hardware.device_name(cluster.device),
            "precision": self.precision,
            "micro_batch_sizes": self.micro_batch_sizes,
        }

    def __str__(self) -> str:
        where = "{parameters:,} parameters on {ranks} x {device} in {precision}".format(**self.facts())
        share = f"{self.passes[0]} x up to {self.micro_batch_sizes[0]} examples a rank a step"
        return f"{where}, ZeRO stage {self.stage}; {share}."


@contextmanager
def prepared(
    job: Job, config: LoopConfig, cluster: Cluster, progress: Progress, source: Path | None
) -> Iterator[Setup]:
    """`source` is the checkpoint that `progress` came from."""
    precision = cluster.on_first(lambda: hardware.choose_precision(config.train.precision, cluster.device))
    sizes = choose_micro_batch_sizes(job, config, cluster, precision, progress.micro_batch_sizes)
    passes = [num_passes(phase.batch_size, cluster.size, size) for phase, size in zip(job.phases, sizes, strict=True)]
    peak = hardware.peak_flops(cluster.device, precision)
    model = cluster.on_each(lambda: _build(job, config, source))
    num_parameters = sum(parameter.numel() for parameter in model.parameters())
    with closing(Engine(model, config, cluster, precision, max(sizes), max(passes))) as engine:
        if source:
            saving.restore_optimizer(source, engine, progress)
        yield Setup(engine, num_parameters, precision, config.zero.stage, sizes, passes, peak and peak * cluster.size)


def _build(job: Job, config: LoopConfig, source: Path | None) -> nn.Module:
    torch.manual_seed(config.seed)
    model = job.build_model()
    if source:
        saving.restore_weights(source, model)
    encoder_of(model).activation_checkpointing = config.train.activation_checkpointing
    if config.train.compile:
        if config.zero.stage == 3:
            logger.warning("zero.stage=3 breaks compiled layers into pieces, so train.compile will gain little.")
        encoder_of(model).compile_layers()
        if isinstance(model, PretrainingModel):
            model.compile_loss()
    return model
