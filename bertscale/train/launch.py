"""Everything around the loop: meeting the other ranks, the checks before the first step, and the final model."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertscale.config.loop import LoopConfig
from bertscale.monitor.run import Monitor
from bertscale.runtime import faults, hardware
from bertscale.runtime.cluster import Cluster, join_cluster
from bertscale.train import budget
from bertscale.train.checkpoint import run_folder, store
from bertscale.train.checkpoint.store import Progress
from bertscale.train.estimates.sizing import batch_warnings, epoch_warnings
from bertscale.train.job import Job
from bertscale.train.zero.config import check_extra_keys

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    model: Path
    steps: int
    evaluation: dict[str, float]  # at the last step

    def __str__(self) -> str:
        scores = "".join(f", {name} {value:.5g}" for name, value in self.evaluation.items())
        return f"{self.model}: {self.steps:,} steps{scores}"


@dataclass(frozen=True)
class Launch:
    """This process's place in a job. It can run several `Job`s in turn."""

    cluster: Cluster
    stop: faults.StopRequest

    def run(self, job: Job, config: LoopConfig) -> Outcome:
        """Train, or resume, in `config.output`. Every rank calls this."""
        cluster = self.cluster
        run_folder.check_ranks_agree(job, config, cluster)
        with run_folder.claim(config.output, cluster, config.faults.timeout) as run:
            fresh = Progress()  # a trial notes its micro-batch here, so that the run has the one that was timed
            if job.hours is not None:
                pace = budget.find_pace(job.hours, run, cluster, functools.partial(self._trial, job, config, fresh))
                job = budget.fit_to_hours(job, job.hours, pace)
            resumed = cluster.on_rank_zero(lambda: run_folder.resume_point(run, job, config))
            if job.hours is not None:  # only now: a command that is refused was timed with the wrong settings
                cluster.on_rank_zero(lambda: budget.store_pace(run, pace))
            if job.kind == "pretrain":
                self._warn_of_waste(job)
            progress = self._train(job, config, run, resumed or fresh, resumed is not None)
        return Outcome(run / "model", progress.step, progress.evaluation)

    def _warn_of_waste(self, job: Job) -> None:
        on_gpu = self.cluster.device.type == "cuda"
        for phase in job.phases:
            for warning in batch_warnings(phase, self.cluster.size, on_gpu) + epoch_warnings(phase, phase.steps):
                logger.warning(warning)

    # DeepSpeed takes seconds to import, so these methods load it only after all that can be refused has been.

    def _train(self, job: Job, config: LoopConfig, run: Path, progress: Progress, resumed: bool) -> Progress:
        from bertscale.train.loop import Loop
        from bertscale.train.setup import prepared

        cluster = self.cluster
        source = store.checkpoint_folder(run, progress.step) if resumed else None
        with prepared(job, config, cluster, progress, source) as setup, ExitStack() as stack:
            logger.info(f"{setup}" + (f" Resuming from step {progress.step:,}." if resumed else ""))
            monitor = None
            if cluster.is_rank_zero:
                monitor = stack.enter_context(_monitor(job, config, run, job.facts | setup.facts(), progress.step))
            with faults.watchdog(config.faults.timeout, cluster.rank, faults.ranks_on_this_node(cluster)) as heartbeat:
                Loop(job, config, run, setup, progress, monitor, self.stop, heartbeat).train()
            last = store.checkpoint_folder(run, progress.step)
            cluster.on_rank_zero(lambda: store.copy_model(last, run / "model"))
            # The others wait for this, or a launcher might take rank 0 for a straggler.
            cluster.on_rank_zero(lambda: monitor.finish(run / "model") if monitor else None)
        return progress

    def _trial(self, job: Job, config: LoopConfig, progress: Progress) -> Iterator[float]:
        from bertscale.train.setup import prepared

        with prepared(job, config, self.cluster, progress, None) as setup:
            stepper = setup.stepper(heartbeat=lambda: None, requests=dict)
            feed = setup.feed((0, index) for index in itertools.count())
            while True:
                yield stepper.step(feed, lr=0.0).seconds


@contextmanager
def launched(config: LoopConfig, catch_signals: bool = True) -> Iterator[Launch]:
    """Build a job inside this, with `cluster.on_each`, so that a refusal on one rank ends them all with its message."""
    check_extra_keys(config.deepspeed)
    hardware.set_numerics(config.train)
    stop = faults.StopRequest()
    with faults.explaining_faults():
        cluster = join_cluster(config.faults.timeout)  # a job that still waits for its nodes must stay easy to end
        with faults.catching_signals(stop) if catch_signals else nullcontext():
            try:
                yield Launch(cluster, stop)
            except BaseException:
                cluster.abandon()
                raise


def _monitor(job: Job, config: LoopConfig, run: Path, facts: dict[str, Any], step: int) -> Monitor:
    settings, parent = dataclasses.asdict(config), Path(job.init) if job.init else None
    return Monitor(
        run,
        config.wandb,
        job=job.kind,
        settings=settings,
        facts=facts,
        start_step=step,
        total_steps=job.steps,
        parent=parent,
    )
