"""Making a job's model and engine on this cluster, new or from a checkpoint."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bertscale.config.loop import LoopConfig
from bertscale.model.stack import encoder_of
from bertscale.runtime import hardware
from bertscale.runtime.cluster import Cluster
from bertscale.runtime.gpus import find_gpu
from bertscale.train.checkpoint import saving
from bertscale.train.checkpoint.store import Progress
from bertscale.train.compile.compilation import Compiled, compiled
from bertscale.train.compile.execution import choose_execution, gpu_step_model
from bertscale.train.estimates.memory import choose_micro_batch_sizes
from bertscale.train.estimates.step_time import Execution
from bertscale.train.feed import count_micro_batches, load_ahead, share
from bertscale.train.job import Batch, Job, Load, Phase
from bertscale.train.step import Stepper
from bertscale.train.zero.engine import Engine

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    job: Job
    engine: Engine
    compiled: Compiled
    num_parameters: int
    precision: str
    stage: int
    micro_batch_sizes: list[int]  # by phase

    @property
    def peak_flops(self) -> float | None:
        """That of the whole cluster, if it is known."""
        cluster = self.engine.cluster
        peak = hardware.peak_flops(cluster.device, self.precision)
        return peak and peak * cluster.size

    def stepper(self, heartbeat: Callable[[], None], requests: Callable[[], dict[str, bool]]) -> Stepper:
        stopwatch = hardware.Stopwatch(self.engine.cluster.device)
        return Stepper(self.engine, self.compiled.graphs, self.job.encoder_config, stopwatch, heartbeat, requests)

    def feed(self, steps: Iterable[tuple[int, int]]) -> Generator[list[tuple[Batch, bool]], None, None]:
        """Yield this rank's micro-batches for each step, which is given as its phase's number and its index there."""
        cluster = self.engine.cluster
        phases = self.job.phases
        loads = [_loader(self.job, phase, self.compiled.execution) for phase in phases]
        sizes = self.micro_batch_sizes
        return load_ahead(((loads[n], share(phases[n], index, cluster, sizes[n])) for n, index in steps), cluster)

    def facts(self) -> dict[str, Any]:
        cluster = self.engine.cluster
        return {
            "parameters": self.num_parameters,
            "ranks": cluster.size,
            "device": hardware.device_name(cluster.device),
            "precision": self.precision,
            "execution": self.compiled.execution,
            "micro_batch_sizes": self.micro_batch_sizes,
        }

    def __str__(self) -> str:
        size = self.micro_batch_sizes[0]
        micro_batches = count_micro_batches(self.job.phases[0].batch_size, self.engine.cluster.size, size)
        where = "{parameters:,} parameters on {ranks} x {device} in {precision}, {execution}".format(**self.facts())
        return f"{where}, ZeRO stage {self.stage}; {micro_batches} x up to {size} examples per rank per step."


@contextmanager
def prepared(
    job: Job, config: LoopConfig, cluster: Cluster, progress: Progress, source: Path | None
) -> Iterator[Setup]:
    """`source` is the checkpoint that `progress` came from."""
    precision = cluster.on_rank_zero(lambda: hardware.choose_precision(config.train.precision, cluster.device))
    sizes = choose_micro_batch_sizes(job, config, cluster, precision, progress.micro_batch_sizes)
    passes = [
        count_micro_batches(phase.batch_size, cluster.size, size) for phase, size in zip(job.phases, sizes, strict=True)
    ]
    execution = cluster.on_rank_zero(lambda: planned_execution(job, config, cluster, precision, sizes))
    probes = cluster.on_every_rank(lambda: _probes(job, execution, sizes))
    model = cluster.on_every_rank(lambda: _build(job, config, source))
    num_parameters = sum(parameter.numel() for parameter in model.parameters())
    with closing(Engine(model, config, cluster, precision, max(sizes), max(passes))) as engine:
        if source:
            saving.restore_optimizer(source, engine, progress)
        with compiled(engine, execution, probes, precision) as outcome:
            yield Setup(job, engine, outcome, num_parameters, precision, config.zero.stage, sizes)


def planned_execution(job: Job, config: LoopConfig, cluster: Cluster, precision: str, sizes: list[int]) -> Execution:
    if config.train.compile is True and config.zero.stage == 3:
        logger.warning("train.compile=true is not used at zero.stage=3, whose weights come and go inside a pass.")
    step_model = None
    if cluster.device.type == "cuda":
        gpu = find_gpu(hardware.device_name(cluster.device))
        step_model = gpu_step_model(job, config, gpu, precision, cluster.size)
    return choose_execution(job, config, sizes, step_model)


def _probes(job: Job, execution: Execution, sizes: list[int]) -> list[Batch]:
    """Load a micro-batch of each phase. They are the same at every start, since kernels are tuned to their sizes."""
    if execution == "uncompiled":
        return []
    return [_loader(job, phase, execution)(0, size) for phase, size in zip(job.phases, sizes, strict=True)]


def _loader(job: Job, phase: Phase, execution: Execution) -> Load:
    pad = job.pad
    if execution != "CUDA graphs" or pad is None:
        return phase.load
    return lambda start, stop: pad(phase.load(start, stop), phase.max_length)


def _build(job: Job, config: LoopConfig, source: Path | None) -> nn.Module:
    torch.manual_seed(config.seed)
    model = job.build_model()
    if source:
        saving.restore_weights(source, model)
    encoder_of(model).activation_checkpointing = config.train.activation_checkpointing
    return model
