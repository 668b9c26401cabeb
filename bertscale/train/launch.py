"""Everything around the loop: meeting the other ranks, the checks before the first step, and the final model."""

import dataclasses
import functools
import itertools
import logging
import re
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bertscale.config.loop import LoopConfig
from bertscale.errors import UserError
from bertscale.monitor.run import Monitor
from bertscale.monitor.trackers import check_trackers
from bertscale.runtime import faults, hardware
from bertscale.runtime.cluster import Cluster, join_cluster
from bertscale.runtime.stopping import StopRequest, stoppable
from bertscale.runtime.watchdog import Watchdog, excused
from bertscale.streams import lossy_output
from bertscale.train import budget, divergence
from bertscale.train.checkpoint import history, restoring, resuming, run_folder, store
from bertscale.train.checkpoint.mirror import Mirror, opened_mirror
from bertscale.train.estimates.micro_batches import choose_micro_batch_sizes
from bertscale.train.estimates.set_usage import describe_mixtures
from bertscale.train.estimates.sizing import batch_warnings, epoch_warnings
from bertscale.train.job import Job, Position
from bertscale.train.progress import Progress
from bertscale.train.zero.config import check_extra_keys

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    model: Path
    steps: int
    evaluation: dict[str, float]  # at the last step

    def __str__(self) -> str:
        """Give the overall scores, and the main one of each set and of the minimal pairs."""
        shown = [key for key in self.evaluation if re.fullmatch(r"[^/]+(/mlm_loss|/accuracy)?", key)]
        scores = "".join(f", {key} {self.evaluation[key]:.5g}" for key in shown)
        return f"{self.model}: {self.steps:,} steps{scores}"


@dataclass(frozen=True)
class Launch:
    """A launch is this process's place in a cluster. It can run several `Job`s in turn."""

    cluster: Cluster
    stop: StopRequest
    watchdog: Watchdog

    def run(self, job: Job, config: LoopConfig) -> Outcome:
        """Train, or resume, in `config.output`. Every rank calls this."""
        cluster = self.cluster
        resuming.check_ranks_agree(job, config, cluster)
        if config.checkpoint.keep_best and not any(phase.evaluate for phase in job.phases):
            raise UserError("checkpoint.keep_best=true needs validation examples, and train.eval_examples above 0.")
        with (
            run_folder.claim(config.output, cluster, config.faults.timeout, bool(config.checkpoint.mirror)) as run,
            opened_mirror(run, config.checkpoint.mirror, cluster) as mirror,
        ):
            fresh = Progress()
            pace = None
            if job.hours is not None:
                # The run keeps the micro-batch that was timed.
                fresh = Progress(micro_batch_sizes=choose_micro_batch_sizes(job, config, cluster, {}).automatic)
                pace = budget.find_pace(job.hours, run, cluster, functools.partial(self._trial, job, config, fresh))
                job = budget.fit_to_hours(job, job.hours, pace)
            checkpoint = restoring.read_on_rank_zero(cluster, lambda: resuming.resume_point(run, job, config, mirror))
            resumed = checkpoint.progress if checkpoint else None
            if pace is not None:  # only now: a command that is refused was timed with the wrong settings
                cluster.on_rank_zero(lambda: budget.store_pace(run, pace))
            if resumed and divergence.has_diverged(resumed, job, config):
                raise divergence.high_loss_error(resumed, job, config)
            for table in describe_mixtures(job):
                logger.info(table)
            self._warn_of_waste(job)
            start = history.brought_up_to_date(resumed or fresh, cluster.on_rank_zero(lambda: history.read(run)))
            progress = self._train(job, config, run, start, checkpoint, mirror)
        return Outcome(run / "model", progress.step, progress.evaluation)

    def _warn_of_waste(self, job: Job) -> None:
        """Fine-tuning is short, and its small batches are chosen for the result."""
        if job.kind == "finetune":
            return
        on_gpu = self.cluster.device.type == "cuda"
        for phase in job.phases:
            for warning in batch_warnings(phase, self.cluster.size, on_gpu) + epoch_warnings(phase, phase.steps):
                logger.warning(warning)

    # DeepSpeed takes seconds to import, so these methods load it only after all that can be refused has been.

    def _train(
        self,
        job: Job,
        config: LoopConfig,
        run: Path,
        start: Progress,
        checkpoint: store.Checkpoint | None,
        mirror: Mirror | None,
    ) -> Progress:
        from bertscale.train.checkpoint.keeping import Keeper
        from bertscale.train.loop import Loop
        from bertscale.train.setup import prepared

        cluster = self.cluster
        with prepared(job, config, cluster, start, checkpoint) as setup, ExitStack() as stack:
            logger.info(f"{setup} Resuming from step {start.step:,}." if checkpoint else str(setup))
            monitor = None
            if cluster.is_rank_zero:
                monitor = stack.enter_context(_monitor(job, config, run, job.facts | setup.facts(), start.step))
            with self.stop.deferred(), self.watchdog.expecting_heartbeats() as heartbeat:
                keeper = stack.enter_context(closing(Keeper(run, job, config, setup.engine, heartbeat)))
                keeper.begin(start, has_checkpoint=checkpoint is not None, mirror=mirror)
                with keeper.flushing():
                    end = Loop(setup, config, keeper, start, monitor, self.stop, heartbeat).train()
            cluster.on_rank_zero(lambda: store.copy_model(store.checkpoint_folder(run, end.step), run / "model"))
            # The others wait for this, or a launcher might take rank 0 for a straggler.
            cluster.on_rank_zero(lambda: _finish(monitor, run / "model"))
            keeper.finish()
        return end

    def _trial(self, job: Job, config: LoopConfig, start: Progress) -> Generator[float, None, None]:
        """Yield the seconds of one step after another, on a model that is then thrown away."""
        from bertscale.train.setup import prepared

        positions = (Position(0, index) for index in itertools.count())
        with (
            prepared(job, config, self.cluster, start, None) as setup,
            closing(setup.feed(positions)) as feed,
            self.watchdog.expecting_heartbeats() as heartbeat,
        ):
            stepper = setup.stepper(heartbeat)
            while True:
                yield stepper.step(feed, lr=0.0).seconds


@contextmanager
def launched(config: LoopConfig) -> Iterator[Launch]:
    """Meet the other ranks. Inside, the job can be stopped, a hang ends it, and a fault of the machine is a message.

    Build a job inside this, with `cluster.on_every_rank`, so that a refusal on one rank ends them all.
    """
    check_extra_keys(config.deepspeed)
    hardware.set_numerics(config.train)
    with lossy_output(), stoppable() as stop, faults.explaining_faults():
        watchdog = Watchdog(config.faults.timeout, stop)
        with watchdog.running():
            cluster = join_cluster(config.faults.timeout)
            try:
                watchdog.watch_ranks(cluster)
                cluster.on_rank_zero(lambda: check_trackers(config.tensorboard, config.tracker))
                yield Launch(cluster, stop, watchdog)
            except BaseException:
                cluster.abandon()
                raise


def _finish(monitor: Monitor | None, model: Path) -> None:
    if monitor:
        with excused():  # W&B's upload has a limit of its own
            monitor.finish(model)


def _monitor(job: Job, config: LoopConfig, run: Path, facts: dict[str, Any], step: int) -> Monitor:
    return Monitor(
        run,
        config.wandb,
        job=job.kind,
        settings=dataclasses.asdict(config),
        facts=facts,
        start_step=step,
        total_steps=job.steps,
        parent=Path(job.init) if job.init else None,
        tensorboard=config.tensorboard,
        tracker=config.tracker,
    )
