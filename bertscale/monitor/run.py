"""The training loop calls `Monitor`. It takes plain numbers, so it waits neither for a device nor for W&B."""

import logging
import os
import time
import uuid
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from bertscale.config.monitor import WandbConfig
from bertscale.monitor import journal
from bertscale.monitor.alerts import Alert, MetricAlerts, StallWatchdog
from bertscale.monitor.console import ProgressDisplay
from bertscale.monitor.journal import Row
from bertscale.monitor.report import REPORT, write_report
from bertscale.monitor.uploader import Uploader

logger = logging.getLogger(__name__)


class Monitor:
    """Records one start of a run. Make it on rank 0 only, and use it in a `with` statement.

    `start_step` is the checkpoint resumed from, or 0. `facts` are what the settings do not say, such as the data's
    summary. If `parent` is the model folder of another run, W&B groups the two.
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
    ) -> None:
        self._run = run
        self._step = start_step
        self._complete = False
        events = journal.read_events(run)
        reached = max([start_step, *(row["step"] for row in journal.recent_metrics(run))])
        # Steps after the checkpoint are about to be run again. A step 0 has no checkpoint, so it is run again too.
        journal.drop_after(run, start_step if start_step > 0 else -1)
        rows = journal.recent_metrics(run)
        self._last_logged = rows[-1]["step"] if rows else -1
        self._metric_alerts = MetricAlerts(rows)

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
                wandb=_wandb_identity(run, wandb, events, parent),
                settings=settings,
                facts=facts,
            )
            self._uploader = Uploader(run, wandb)
            stack.callback(lambda: self._uploader.close(self._last_logged, self._complete))
            self._uploader.keep_running(self._last_logged)
            self._display = ProgressDisplay(start_step, total_steps)
            stack.callback(self._display.close)
            self._stall = StallWatchdog(start_step, wandb.stall_minutes * 60, self._alert)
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
        for alert in self._metric_alerts.check(row):
            self._alert(alert)

    def sync(self) -> None:
        """Call before each checkpoint, so that no checkpoint is ahead of the record."""
        self._events.sync()
        self._metrics.sync()
        self._uploader.keep_running(self._last_logged)

    def finish(self, model: Path | None) -> None:
        """The run is complete: write its report, and let W&B finish."""
        self._stall.close()
        self._display.close()
        self._record("finish", self._step, model=str(model.resolve()) if model else None)
        self.sync()
        try:
            write_report([self._run], self._run / REPORT)
        except Exception as error:  # the model is saved, and must not look lost
            logger.warning(f"The report could not be written: {error}. Try `bertscale report run={self._run}`.")
        self._complete = True
        self._opened.close()

    def _alert(self, alert: Alert) -> None:
        self._record("alert", **asdict(alert))
        logger.warning(f"{alert.title} at step {alert.step:,}: {alert.text}")

    def _record(self, event: str, step: int, **details: Any) -> None:
        self._events.append({"event": event, "step": step, "time": time.time(), **details})


def _wandb_identity(run: Path, wandb: WandbConfig, events: list[Row], parent: Path | None) -> Row:
    """Return the run's id, name and group in W&B. The id and the group are chosen at the first start."""
    name = wandb.name or os.environ.get("WANDB_NAME") or run.resolve().name
    if starts := journal.of_kind("start", events):
        return starts[0]["wandb"] | {"name": name}
    run_id = uuid.uuid4().hex[:12]
    group = os.environ.get("WANDB_RUN_GROUP") or _group_of(parent) or f"{name[:64]}-{run_id}"
    return {"id": run_id, "name": name, "group": group}


def _group_of(model: Path | None) -> str | None:
    """Return the W&B group of the run that holds this model folder, if there is one."""
    if model is None:
        return None
    try:
        starts = journal.of_kind("start", journal.read_events(model.resolve().parent))
        return starts[0]["wandb"]["group"]
    except Exception:  # not a run of ours, or not one that we may read: no reason to refuse its model
        return None
