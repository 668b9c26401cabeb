"""The training loop calls `Monitor`. It takes plain numbers, so it waits neither for a device nor for W&B."""

import logging
import time
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from bertscale.config.monitor import WandbConfig
from bertscale.monitor import journal
from bertscale.monitor.alerts import Alert, MetricAlerts, StallWatchdog
from bertscale.monitor.console import ProgressDisplay
from bertscale.monitor.provenance import describe_start, without_secrets
from bertscale.monitor.report import REPORT, write_report
from bertscale.monitor.trackers import UserTracker
from bertscale.monitor.uploader import Uploader
from bertscale.monitor.wandb_identity import choose_identity

logger = logging.getLogger(__name__)


class Monitor:
    """Records one start of a run. Make it on rank 0 only, and use it in a `with` statement.

    `start_step` is the checkpoint resumed from, or 0. `facts` are what the settings do not say, such as the data's
    summary. If `parent` is the model folder of another run, W&B groups the two. `tensorboard` and `tracker` are the
    settings of those names.
    """

    def __init__(
        self,
        run: Path,
        wandb: WandbConfig,
        *,
        job: str,
        settings: dict[str, Any],
        facts: dict[str, Any],
        start_step: int,
        total_steps: int,
        parent: Path | None = None,
        tensorboard: bool = False,
        tracker: str | None = None,
    ) -> None:
        self._run = run
        self._step = start_step
        self._complete = False
        self._tracker = UserTracker(tracker) if tracker else None
        self._tensorboard = None
        settings = without_secrets(settings)
        starts = journal.of_kind("start", journal.read_events(run))
        reached = max([start_step, *(row["step"] for row in journal.recent_metrics(run))])
        journal.drop_after(run, journal.kept_until(start_step))  # the later steps are about to be run again
        rows = journal.recent_metrics(run)
        self._last_logged = rows[-1]["step"] if rows else -1
        self._metric_alerts = MetricAlerts(rows, spikes=job != "finetune")

        with ExitStack() as stack:
            self._metrics = journal.Writer(run / journal.METRICS)
            stack.callback(self._metrics.close)
            self._events = journal.Writer(run / journal.EVENTS)
            stack.callback(self._events.close)
            self._record(
                "start",
                start_step,
                format_version=journal.FORMAT_VERSION,
                job=job,
                total_steps=total_steps,
                reached=reached,
                wandb=choose_identity(run, wandb, settings, starts, parent),
                folder=str(run.resolve()),
                settings=settings,
                facts=without_secrets(facts),
                provenance=describe_start(),
            )
            if self._tracker:
                stack.callback(self._tracker.close)
            if tensorboard:
                from bertscale.monitor.tensorboard_log import TensorBoardLog  # TensorBoard is an extra

                self._tensorboard = TensorBoardLog(run, self._last_logged)
                stack.callback(self._tensorboard.close)
            self._uploader = Uploader(run, wandb)
            stack.callback(lambda: self._uploader.close(self._last_logged, self._complete))
            self._uploader.keep_running(self._last_logged)
            self._display = ProgressDisplay(start_step, total_steps)
            stack.callback(self._display.close)
            self._stall = StallWatchdog(start_step, wandb.stall_minutes * 60, self.alert)
            stack.callback(self._stall.close)
            self._opened = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def advance(self, step: int) -> None:
        """Call after every step, and again for each micro-batch of an evaluation."""
        self._step = step
        self._stall.advance(step)
        self._display.advance(step)

    def log(self, step: int, metrics: dict[str, float], fills: list[dict[str, Any]] | None = None) -> None:
        """Write a step's one row. A fill is `{"text": "a [MASK] c", "expected": ["b"], "predicted": ["x"]}`."""
        row = {"step": step} | {key: value if type(value) is int else float(value) for key, value in metrics.items()}
        self._display.show(row)
        if step <= self._last_logged:  # a run resumed at its last step, and evaluated again
            return
        self._last_logged = step
        if fills:  # before the row, so that whoever reads the row finds them
            self._record("fills", step, fills=fills)
        self._metrics.append(row)
        if self._tensorboard:
            self._tensorboard.catch_up()
        if self._tracker:
            self._tracker.send(row)
        for alert in self._metric_alerts.check(row):
            self.alert(alert)

    def sync(self) -> None:
        """Call before each checkpoint, so that no checkpoint is ahead of the record."""
        self._events.sync()
        self._metrics.sync()
        if self._tensorboard:
            self._tensorboard.sync()
        self._uploader.keep_running(self._last_logged)

    def finish(self, model: Path | None) -> None:
        """The run is complete: write its report, and let W&B finish."""
        self._stall.close()
        self._display.close()
        self._record("finish", self._step, model=str(model.resolve()) if model else None)
        self.sync()
        if self._tensorboard:
            self._tensorboard.catch_up(limit=None)
        try:
            write_report([self._run], self._run / REPORT)
        except Exception as error:  # the model is saved, and must not look lost
            logger.warning(f"The report could not be written: {error}. Try `bertscale report run={self._run}`.")
        self._complete = True
        self._opened.close()

    def alert(self, alert: Alert) -> None:
        """Record trouble, and tell the console and W&B of it."""
        self._record("alert", **asdict(alert))
        logger.warning(f"{alert.title} at step {alert.step:,}: {alert.text}")

    def _record(self, event: str, step: int, **details: Any) -> None:
        self._events.append({"event": event, "step": step, "time": time.time(), **details})
