"""Noticing trouble: a loss spike, non-finite steps, a stall. Each is raised once when it begins, not while it lasts."""

import math
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from bertscale.monitor.formatting import format_duration
from bertscale.monitor.journal import Row

# A spike stands above the median of the recent losses by both of these margins.
SPIKE_STDS = 6  # standard deviations
SPIKE_FLOOR = 0.5
WINDOW = 20
MAD_TO_STD = 1.4826  # from the median absolute deviation, for normal noise


@dataclass(frozen=True)
class Alert:
    step: int
    title: str
    text: str


class MetricAlerts:
    """Checks each logged row against the rows before it, starting from those of an earlier start.

    Fine-tuning has no use for `spikes`: a few rare or heavily weighted examples make the loss of a healthy step.
    """

    def __init__(self, earlier: Iterable[Row], spikes: bool = True) -> None:
        self._reports_spikes = spikes
        self._losses: deque[float] = deque(maxlen=WINDOW)
        self._skipped = 0
        self._ongoing: set[str] = set()
        for row in earlier:
            self._remember(row)

    def check(self, row: Row) -> list[Alert]:
        """Return an alert for each kind of trouble that this row shows and the last one did not."""
        if "train/loss" not in row:
            return []
        findings = {"Loss spike": self._spike(row), "Non-finite steps": self._non_finite(row)}
        troubles = {title: text for title, text in findings.items() if text}
        alerts = [Alert(row["step"], title, text) for title, text in troubles.items() if title not in self._ongoing]
        self._ongoing = set(troubles)
        self._remember(row)
        return alerts

    def _remember(self, row: Row) -> None:
        loss = row.get("train/loss")
        if loss is not None and math.isfinite(loss):
            self._losses.append(loss)
        self._skipped = row.get("train/skipped_steps", self._skipped)

    def _spike(self, row: Row) -> str | None:
        loss = row["train/loss"]
        if not self._reports_spikes or len(self._losses) < WINDOW // 2 or not math.isfinite(loss):
            return None
        usual = statistics.median(self._losses)
        std = MAD_TO_STD * statistics.median(abs(earlier - usual) for earlier in self._losses)
        if loss <= usual + max(SPIKE_STDS * std, SPIKE_FLOOR):
            return None
        return (
            f"the loss is {loss:.3f}, up from about {usual:.3f}. A new phase may begin so. Otherwise, if it does not "
            "come back, stop the run, take it back with `bertscale rewind`, and start it with a lower learning rate."
        )

    def _non_finite(self, row: Row) -> str | None:
        skipped = row.get("train/skipped_steps", self._skipped) - self._skipped
        # fp16 finds its loss scale by overflowing, so there a skipped step is routine until the scale has run out.
        if skipped > 0 and row.get("train/loss_scale", 1) <= 1:
            return f"{skipped:.0f} more step(s) had a non-finite loss or gradient, and were skipped."
        return None if math.isfinite(row["train/loss"]) else f"the loss is {row['train/loss']}."


class StallWatchdog:
    """Calls `on_stall` from a thread of its own, since a stalled loop can call nothing."""

    def __init__(self, step: int, seconds: float, on_stall: Callable[[Alert], None]) -> None:
        self._latest = (step, time.monotonic())
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(seconds, on_stall), name="stall-watch", daemon=True)
        self._thread.start()

    def advance(self, step: int) -> None:
        self._latest = (step, time.monotonic())

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self, seconds: float, on_stall: Callable[[Alert], None]) -> None:
        reported = None
        while not self._closed.wait(min(seconds / 4, 5)):
            step, since = self._latest
            waited = time.monotonic() - since
            if step != reported and waited > seconds:
                reported = step
                duration = format_duration(waited)
                text = f"no step has finished for {duration}. If that is usual here, raise wandb.stall_minutes."
                on_stall(Alert(step, "Stall", text))
