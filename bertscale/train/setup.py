"""Making a job's model and engine on this cluster, new or from a checkpoint."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from bertscale.config.loop import LoopConfig
from bertscale.model.stack import encoder_of
from bertscale.runtime import hardware
from bertscale.runtime.cluster import Cluster
from bertscale.runtime.feed import (
    Batch,
    Feed,
    Load,
    MicroBatchRange,
    count_micro_batches,
    split_across_ranks,
)
from bertscale.runtime.gpus import find_gpu
from bertscale.train.checkpoint import restoring
from bertscale.train.checkpoint.store import Checkpoint
from bertscale.train.compile.compilation import compiled
from bertscale.train.compile.execution import choose_execution, gpu_step_model
from bertscale.train.estimates.micro_batches import MicroBatchSizes, choose_micro_batch_sizes
from bertscale.train.estimates.step_time import Execution
from bertscale.train.job import Job, Position
from bertscale.train.progress import Progress
from bertscale.train.step import Stepper
from bertscale.train.zero.engine import Engine

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """A job that is ready for its steps."""

    job: Job
    engine: Engine
    execution: Execution
    precision: str
    stage: int
    micro_batches: MicroBatchSizes

    @property
    def peak_flops(self) -> float | None:
        """This is the whole cluster's peak, if it is known."""
        cluster = self.engine.cluster
        peak = hardware.peak_flops(cluster.device, self.precision)
        return peak * cluster.size if peak else None

    def stepper(
        self, heartbeat: Callable[[], None] = lambda: None, requests: Callable[[], dict[str, bool]] = dict
    ) -> Stepper:
        return Stepper(self.job, self.engine, heartbeat, requests)

    def feed(self, positions: Iterable[Position]) -> Feed:
        return Feed(map(self._share_of_step, positions), self.engine.cluster)

    def _share_of_step(self, position: Position) -> tuple[Load, list[MicroBatchRange]]:
        phase = self.job.phases[position.phase]
        examples = phase.batches.positions(position.step_in_phase)
        size = self.micro_batches.sizes[position.phase]
        ranges = split_across_ranks(examples.start, examples.stop, self.engine.cluster, size)
        return phase.load, ranges

    def facts(self) -> dict[str, Any]:
        cluster = self.engine.cluster
        return {
            "parameters": self.job.num_parameters,
            "ranks": cluster.size,
            "device": hardware.device_name(cluster.device),
            "precision": self.precision,
            "execution": self.execution,
            "micro_batch_sizes": self.micro_batches.sizes,
        }

    def __str__(self) -> str:
        size = self.micro_batches.sizes[0]
        count = count_micro_batches(self.job.phases[0].batch_size, self.engine.cluster.size, size)
        where = "{parameters:,} parameters on {ranks} x {device} in {precision}, {execution}".format(**self.facts())
        return f"{where}, ZeRO stage {self.stage}; {count} x up to {size} examples per rank per step."


@contextmanager
def prepared(
    job: Job, config: LoopConfig, cluster: Cluster, progress: Progress, checkpoint: Checkpoint | None
) -> Iterator[Setup]:
    """Build the model and its engine, restore `checkpoint` if `progress` came from one, and compile, on every rank."""
    precision = cluster.agree_on_precision(config.train.precision)
    micro_batches = choose_micro_batch_sizes(job, config, cluster, progress.micro_batch_sizes)
    sizes = micro_batches.sizes
    execution = cluster.on_rank_zero(lambda: planned_execution(job, config, cluster, precision, sizes))
    probes = cluster.on_every_rank(lambda: _probes(job, execution, sizes))
    teacher = cluster.on_every_rank(lambda: build_teacher(job, cluster.device, precision))
    model = cluster.on_every_rank(lambda: _build(job, config))
    if checkpoint:
        restoring.restore_weights(checkpoint, model, cluster)
    counts = [
        count_micro_batches(phase.batch_size, cluster.size, size) for phase, size in zip(job.phases, sizes, strict=True)
    ]
    with closing(Engine(model, config, cluster, precision, max(sizes), max(counts), teacher)) as engine:
        if checkpoint:
            restoring.restore_optimizer(checkpoint, engine)
        hardware.return_freed_memory()  # building the engine frees several copies of the model, more than a step needs
        with compiled(engine, execution, probes, precision) as used:
            yield Setup(job, engine, used, precision, config.zero.stage, micro_batches)


def planned_execution(job: Job, config: LoopConfig, cluster: Cluster, precision: str, sizes: list[int]) -> Execution:
    if config.train.compile is True and config.zero.stage == 3:
        logger.warning("train.compile=true is not used at zero.stage=3, whose weights come and go inside a pass.")
    step_model = None
    if cluster.device.type == "cuda":
        gpu = find_gpu(hardware.device_name(cluster.device))
        step_model = gpu_step_model(job, config, gpu, precision, cluster.size)
    return choose_execution(job, config, sizes, step_model)


def build_teacher(job: Job, device: torch.device, precision: str) -> nn.Module | None:
    return job.teacher.build_model().to(device, hardware.DTYPES[precision]) if job.teacher else None


def _probes(job: Job, execution: Execution, sizes: list[int]) -> list[Batch]:
    """Load a micro-batch of each phase. They are the same at every start, since kernels are tuned to their sizes."""
    if execution == "uncompiled":
        return []
    return [phase.load(0, size) for phase, size in zip(job.phases, sizes, strict=True)]


def _build(job: Job, config: LoopConfig) -> nn.Module:
    torch.manual_seed(config.seed)
    model = job.build_model()
    encoder_of(model).activation_checkpointing = config.train.activation_checkpointing
    return model
