"""The step loop, for pretraining and fine-tuning alike."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bertscale.config.loop import LoopConfig
from bertscale.errors import Stopped, UserError
from bertscale.model.loss import LossOutput
from bertscale.monitor.run import Monitor
from bertscale.runtime.faults import StopRequest
from bertscale.runtime.hardware import seed_generators
from bertscale.train import metrics, schedule
from bertscale.train.checkpoint import run_folder, saving, store
from bertscale.train.checkpoint.store import Progress
from bertscale.train.feed import evaluator
from bertscale.train.job import Batch, Evaluation, Job, Phase
from bertscale.train.metrics import StepResult
from bertscale.train.setup import Setup
from bertscale.train.zero.engine import Engine

logger = logging.getLogger(__name__)


@dataclass
class Loop:
    job: Job
    config: LoopConfig
    run: Path
    setup: Setup
    progress: Progress
    monitor: Monitor | None  # on rank 0
    stop: StopRequest
    heartbeat: Callable[[], None]
    _timed: list[StepResult] = field(default_factory=list)  # since the last logged step
    _saved_at: float = field(default_factory=time.monotonic)
    _bad_steps: int = 0  # in a row

    @property
    def engine(self) -> Engine:
        return self.setup.engine

    def train(self) -> None:
        """Go on from `progress` to the job's last step, which is evaluated and saved."""
        job, config, progress, cluster = self.job, self.config, self.progress, self.engine.cluster
        stepper = self.setup.stepper(self.heartbeat, self._requests)
        steps = range(progress.step + 1, job.steps + 1)
        feed = self.setup.feed(map(job.locate, steps))
        for step in steps:
            number, index = job.locate(step)
            phase = job.phases[number]
            # Seeding each step afresh leaves no generator state to save.
            seed = np.random.SeedSequence([config.seed, step, cluster.rank]).generate_state(1, np.uint64)[0]
            seed_generators(int(seed), cluster.device)
            if index == 0:
                progress.warmup_steps, progress.before_decay = round(phase.warmup * phase.steps), None
            timing = phase.steps, progress.warmup_steps, config.train
            result = stepper.step(feed, phase.lr * schedule.lr_factor(index, *timing))
            self._count(result, phase)

            ends_phase = index + 1 == phase.steps
            evaluation = self._evaluate(number) if ends_phase or step % job.eval_every == 0 else None
            if ends_phase or evaluation or step % config.train.log_every == 0:
                self._log(self._training_metrics(result), evaluation)
            # While steps fail, routine checkpoints would only push the good ones out.
            routine = (step % config.checkpoint.every == 0 or "save" in result.requests) and not self._bad_steps
            starts_decay = config.train.schedule == "wsd" and index + 1 == schedule.decay_start(*timing)
            if starts_decay:
                progress.before_decay = step
            if ends_phase or starts_decay or routine or "stop" in result.requests:
                self._save()
            if "stop" in result.requests and step < job.steps:
                raise Stopped(f"Stopped and saved at step {step:,} of {job.steps:,}. Run the same command to resume.")
        if job.steps == 0:
            self._log({}, self._evaluate(0))
            self._save()

    def _requests(self) -> dict[str, bool]:
        minutes = self.config.checkpoint.minutes or math.inf
        return {"stop": bool(self.stop), "save": time.monotonic() - self._saved_at >= 60 * minutes}

    def _count(self, result: StepResult, phase: Phase) -> None:
        progress = self.progress
        progress.step += 1
        progress.tokens += result.tokens
        progress.examples += phase.batch_size
        self._timed.append(result)
        if self.monitor:
            self.monitor.advance(progress.step)
        finite_loss = math.isfinite(sum(result.objectives.values()))
        if finite_loss:
            progress.unlogged = metrics.add(progress.unlogged, result.objectives)
        if result.applied:
            self._bad_steps = 0
            return
        progress.skipped_steps += 1
        if finite_loss and self.engine.scaler and self.engine.scaler.cur_scale > 1:
            return  # fp16 finding its loss scale
        self._bad_steps += 1
        logger.warning(f"Step {progress.step:,} was skipped: its loss or gradient is not finite.")
        if self._bad_steps >= min(self.config.faults.max_skipped, self.job.steps):
            self._log(self._training_metrics(result), None)
            kept = store.list_checkpoints(self.run)
            raise UserError(
                f"{self._bad_steps} steps in a row were not finite, so the run stops at step {progress.step:,}. "
                + (
                    f"Its last checkpoint, {kept[0]}, is intact, and init= can start a new run from it. "
                    if kept
                    else ""
                )
                + "Try a lower optimizer.lr, a longer train.warmup, or a wider train.precision."
            )

    def _evaluate(self, number: int) -> Evaluation | None:
        def forward(batch: Batch) -> dict[str, LossOutput]:
            self.heartbeat()
            if self.monitor:
                self.monitor.advance(self.progress.step)  # a long evaluation is no stall
            return self.engine.forward(batch, training=False)

        evaluate = self.job.phases[number].evaluate
        if evaluate is None:
            return None
        evaluation = evaluate(evaluator(forward, self.engine.cluster, self.setup.micro_batch_sizes[number]))
        self.progress.evaluation = evaluation.metrics
        return evaluation

    def _training_metrics(self, last: StepResult) -> dict[str, float]:
        """Means since the last logged step, from which the count starts again."""
        progress = self.progress
        train = metrics.means(progress.unlogged or last.objectives) | {"lr": last.lr, "grad_norm": last.grad_norm}
        train |= {"skipped_steps": progress.skipped_steps, "tokens": progress.tokens, "examples": progress.examples}
        train |= {"loss_scale": self.engine.scaler.cur_scale} if self.engine.scaler else {}
        row = metrics.under("train", train) | metrics.under(
            "perf", metrics.performance(self._timed, self.setup.peak_flops)
        )
        progress.unlogged, self._timed = {}, []
        return row

    def _log(self, row: dict[str, float], evaluation: Evaluation | None) -> None:
        if self.monitor:
            evaluation = evaluation or Evaluation({})
            self.monitor.log(self.progress.step, row | metrics.under("eval", evaluation.metrics), evaluation.fills)

    def _save(self) -> None:
        progress = self.progress
        progress.identity = run_folder.identity(self.job, self.config, progress.step)
        if self.monitor:
            self.monitor.sync()
        folder = store.checkpoint_folder(self.run, progress.step)
        saving.save(folder, self.engine, progress, self.job.save_config_and_tokenizer, self.heartbeat)
        keep = self.config.checkpoint.keep
        self.engine.cluster.on_rank_zero(lambda: store.prune(self.run, keep, spare=progress.before_decay))
        self._saved_at = time.monotonic()
