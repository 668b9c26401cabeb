"""The step loop, for pretraining and fine-tuning alike."""

import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NoReturn

import numpy as np

from bertscale.config.loop import LoopConfig
from bertscale.errors import Stopped
from bertscale.model.loss import LossOutput
from bertscale.model.stack import encoder_of
from bertscale.monitor.run import Monitor
from bertscale.runtime.feed import Batch, DataUnavailable, Feed, evaluator
from bertscale.runtime.hardware import seed_generators
from bertscale.runtime.stopping import StopRequest
from bertscale.train import divergence, metrics
from bertscale.train.checkpoint import resuming
from bertscale.train.checkpoint.keeping import Keeper
from bertscale.train.job import Evaluation, Phase, loss_weights
from bertscale.train.metrics import StepResult
from bertscale.train.progress import Progress
from bertscale.train.setup import Setup

logger = logging.getLogger(__name__)


class Loop:
    """The loop runs a job's steps, and evaluates, logs and saves between them.

    It owns the run's `Progress`. Only rank 0 has a `monitor`.
    """

    def __init__(
        self,
        setup: Setup,
        config: LoopConfig,
        keeper: Keeper,
        progress: Progress,
        monitor: Monitor | None,
        stop: StopRequest,
        heartbeat: Callable[[], None],
    ) -> None:
        self._setup = setup
        self._job = setup.job
        self._engine = setup.engine
        self._encoder = encoder_of(setup.engine.model)
        self._config = config
        self._keeper = keeper
        self._progress = progress
        self._monitor = monitor
        self._stop = stop
        self._heartbeat = heartbeat
        self._stepper = setup.stepper(heartbeat, self._requests)
        self._unlogged_steps: list[StepResult] = []
        self._last_saved = time.monotonic()
        self._last_checkpoint = progress.step
        self._bad_steps_in_a_row = 0

    def train(self) -> Progress:
        """Go on to the job's last step, which is evaluated and saved."""
        if self._job.eval_at_start and self._progress.step == 0 < self._job.steps:
            self._log({}, self._evaluate())
        if self._progress.row_before_evaluation:
            self._make_up_evaluation(self._progress.row_before_evaluation)
        steps = range(self._progress.step + 1, self._job.steps + 1)
        with closing(self._setup.feed(map(self._job.locate, steps))) as feed:
            self._take(steps, feed)
        if self._job.steps == 0:
            self._log({}, self._evaluate())
            self._save()
        return self._progress

    def _take(self, steps: range, feed: Feed) -> None:
        for step in steps:
            result = self._step(step, feed)
            if "fail" in result.requests:
                self._keeper.raise_failure()
            evaluation = self._evaluate_after(result) if self._should_evaluate() else None
            if evaluation:
                self._note_best(evaluation)
            has_diverged = divergence.has_diverged(self._progress, self._job, self._config)
            if evaluation or has_diverged or self._should_log():
                self._log(self._training_metrics(result), evaluation)
            if has_diverged:
                self._stop_at_high_loss()
            if self._should_save(result):
                self._save()
            if "stop" in result.requests and step < self._job.steps:
                where = f"step {step:,} of {self._job.steps:,}"
                raise Stopped(f"Stopped and saved at {where}. Run the same command to resume.")

    @contextmanager
    def _saving_if_broken_off(self) -> Iterator[None]:
        """All ranks give up on their data or an evaluation together, between two steps, so the last can be saved."""
        try:
            yield
        except (DataUnavailable, Stopped) as error:
            step = self._progress.step
            if step == 0:
                raise
            if step > self._last_checkpoint:
                self._save()
            where = f"step {step:,} of {self._job.steps:,}"
            raise type(error)(f"{error} The run is saved at {where}. Run the same command to resume.") from error

    def _evaluate_after(self, result: StepResult) -> Evaluation | None:
        """If the evaluation is broken off, the checkpoint keeps the step's metrics, for the next start to log."""
        self._update(row_before_evaluation=self._training_metrics(result))
        evaluation = self._evaluate()
        self._update(row_before_evaluation=None)
        return evaluation

    def _make_up_evaluation(self, row: dict[str, float]) -> None:
        self._encoder.config = self._job.encoder_config_at(self._progress.step)
        evaluation = self._evaluate()
        if evaluation:
            self._note_best(evaluation)
        self._log(row, evaluation)
        self._update(row_before_evaluation=None)
        if divergence.has_diverged(self._progress, self._job, self._config):
            self._stop_at_high_loss()
        self._save()

    def _step(self, step: int, feed: Feed) -> StepResult:
        position = self._job.locate(step)
        phase = self._job.phases[position.phase]
        if position.step_in_phase == 0:
            self._progress = self._progress.in_new_phase(warmup_steps=round(phase.warmup * phase.steps))
        schedule = phase.lr_schedule(self._progress.warmup_steps, self._config.train)
        self._encoder.config = self._job.encoder_config_at(step)
        self._seed(step)
        with self._saving_if_broken_off():
            result = self._stepper.step(feed, phase.lr * schedule.lr_factor(position.step_in_phase))

        batch_size = len(phase.batches.positions(position.step_in_phase))
        self._progress = self._progress.after(result, batch_size)
        if schedule.ends_stable_stretch(position.step_in_phase):
            self._update(before_decay=step)
        if self._config.checkpoint.keep_every and step % self._config.checkpoint.keep_every == 0:
            self._update(milestones=[*self._progress.milestones, step])
        self._unlogged_steps.append(result)
        if self._monitor:
            self._monitor.advance(step)
        self._watch_loss(result, batch_size)
        self._watch_for_skipped_steps(result)
        return result

    def _seed(self, step: int) -> None:
        """Seeding each step afresh leaves no generator state to save."""
        cluster = self._engine.cluster
        [seed] = np.random.SeedSequence([self._config.seed, step, cluster.rank]).generate_state(1, np.uint64)
        seed_generators(int(seed), cluster.device)

    def _requests(self) -> dict[str, bool]:
        seconds_between_saves = 60 * (self._config.checkpoint.minutes or math.inf)
        is_save_due = time.monotonic() - self._last_saved >= seconds_between_saves
        return {"stop": bool(self._stop), "save": is_save_due, "fail": self._keeper.has_failed}

    def _should_evaluate(self) -> bool:
        return self._ends_phase() or self._progress.step % self._job.eval_every == 0

    def _should_log(self) -> bool:
        return self._ends_phase() or self._progress.step % self._config.train.log_every == 0

    def _should_save(self, result: StepResult) -> bool:
        progress = self._progress
        step = progress.step
        is_kept = step in (progress.before_decay, progress.best_step, *progress.milestones[-1:])
        if is_kept or self._ends_phase() or "stop" in result.requests:
            return True
        if self._bad_steps_in_a_row:  # a routine checkpoint would only push a good one out
            return False
        return step % self._config.checkpoint.every == 0 or "save" in result.requests

    def _ends_phase(self) -> bool:
        return self._job.locate(self._progress.step).step_in_phase + 1 == self._phase().steps

    def _phase(self) -> Phase:
        """Return the phase of the step that was just taken."""
        return self._job.phases[self._job.locate(self._progress.step).phase]

    def _update(self, **changes: Any) -> None:
        self._progress = dataclasses.replace(self._progress, **changes)

    def _watch_loss(self, result: StepResult, batch_size: int) -> None:
        loss = metrics.means(result.sums, loss_weights(self._job.objectives))["loss"]
        is_finetuning = self._job.kind == "finetune"
        watch = self._progress.loss_watch.after(loss, self._last_checkpoint, batch_size, is_finetuning)
        self._update(loss_watch=watch)

    def _stop_at_high_loss(self) -> NoReturn:
        """Save first, so that the next start knows the verdict, and a user who overrules it loses no step."""
        if self._monitor:
            self._monitor.alert(divergence.high_loss_alert(self._progress))
        self._save()
        raise divergence.high_loss_error(self._progress, self._job, self._config)

    def _note_best(self, evaluation: Evaluation) -> None:
        """Each phase has validation data of its own, so its first evaluation starts the comparison afresh."""
        progress = self._progress
        if not self._config.checkpoint.keep_best:
            self._update(best_step=None, best_loss=None)
            return
        to_beat = math.inf
        phase = self._job.locate(progress.step).phase
        if progress.best_loss is not None and self._job.locate(progress.best_step or 0).phase == phase:
            to_beat = progress.best_loss
        loss = evaluation.metrics.get("loss", math.inf)
        if loss < to_beat:
            self._update(best_step=progress.step, best_loss=loss)

    def _watch_for_skipped_steps(self, result: StepResult) -> None:
        if result.applied:
            self._bad_steps_in_a_row = 0
            return
        loss_scale = self._engine.loss_scale
        if loss_scale and loss_scale.value > 1 and result.has_finite_loss:
            return  # fp16 is finding its loss scale
        self._bad_steps_in_a_row += 1
        step = self._progress.step
        logger.warning(f"Step {step:,} was skipped: its loss or gradient is not finite.")
        if self._bad_steps_in_a_row < min(self._config.faults.max_skipped, self._job.steps):
            return

        self._log(self._training_metrics(result), None)
        raise divergence.not_finite_error(self._bad_steps_in_a_row, self._progress, self._job, self._config)

    def _evaluate(self) -> Evaluation | None:
        """Return None if the phase has nothing to be evaluated on."""

        def forward(batch: Batch) -> dict[str, LossOutput]:
            self._heartbeat()
            if self._monitor:
                self._monitor.advance(self._progress.step)  # a long evaluation is no stall
            return self._engine.forward(batch, training=False)

        evaluate = self._phase().evaluate
        if evaluate is None:
            return None
        micro_batch_size = self._setup.micro_batches.sizes[self._job.locate(self._progress.step).phase]
        run = evaluator(forward, self._engine.cluster, micro_batch_size, self._heartbeat, lambda: self._stop.is_overdue)
        with self._saving_if_broken_off():
            evaluation = evaluate(run)
        self._update(evaluation=evaluation.metrics)
        return evaluation

    def _training_metrics(self, last: StepResult) -> dict[str, float]:
        """Return the means over the steps since the last logged one."""
        progress = self._progress
        train = metrics.means(progress.unlogged or last.sums, loss_weights(self._job.objectives))
        train["lr"] = last.lr
        train["grad_norm"] = last.grad_norm
        train["skipped_steps"] = progress.skipped_steps
        train["tokens"] = progress.tokens
        train |= metrics.under("tokens", progress.tokens_by_set)
        train["examples"] = progress.examples
        if self._engine.loss_scale:
            train["loss_scale"] = self._engine.loss_scale.value
        performance = metrics.performance(self._unlogged_steps, self._setup.peak_flops)
        return metrics.under("train", train) | metrics.under("perf", performance)

    def _log(self, row: dict[str, float], evaluation: Evaluation | None) -> None:
        if self._monitor:
            evaluation = evaluation or Evaluation({})
            self._monitor.log(self._progress.step, row | metrics.under("eval", evaluation.metrics), evaluation.fills)
        self._update(unlogged={})
        self._unlogged_steps = []

    def _save(self) -> None:
        loss_scale = self._engine.loss_scale
        self._update(
            identity=resuming.identity(self._job, self._config, self._progress.step),
            loss_scale=loss_scale.state() if loss_scale else None,
            micro_batch_sizes=self._setup.micro_batches.automatic,
        )
        progress = self._progress
        if self._monitor:
            self._monitor.sync()
        self._keeper.save(progress)
        self._last_checkpoint = progress.step
        self._last_saved = time.monotonic()
