"""Progress on standard error: a live bar on a terminal, and an occasional plain line in a log file."""

import logging
import math
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from bertscale.monitor.formatting import format_duration, format_number
from bertscale.monitor.journal import Row

SECONDS_BETWEEN_LINES = 30
_SHOWN = {"train/loss": "loss {:.3f}", "perf/tokens_per_second": "{:,.0f} tokens/s"}

logger = logging.getLogger(__name__)


class ProgressDisplay:
    def __init__(self, start_step: int, total_steps: int) -> None:
        self._start_step = start_step
        self._total_steps = total_steps
        self._first: tuple[int, float] | None = None  # pace is measured from here: the first step includes set-up
        self._last_line = -math.inf
        self._figures: dict[str, str] = {}
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=total_steps, completed=start_step)
        self._live = sys.stderr.isatty() and self._bar.console.is_interactive and start_step < total_steps
        if self._live:
            self._bar.start()

    def advance(self, step: int) -> None:
        if self._first is None and step > self._start_step:
            self._first = (step, time.monotonic())
        if self._live:
            self._bar.update(self._task, completed=step, description=self._status(step))

    def show(self, row: Row) -> None:
        step = row["step"]
        place = f"step {step:,}/{self._total_steps:,}"
        for key, form in _SHOWN.items():
            if key in row:
                self._figures[key] = form.format(row[key])
        scores = _scores_by_set(row)
        is_evaluated = bool(scores) and "train/loss" in row
        due = time.monotonic() - self._last_line >= SECONDS_BETWEEN_LINES or step == self._total_steps or is_evaluated
        if self._live:
            self._bar.update(self._task, description=self._status(step))
        elif due and self._figures:
            self._last_line = time.monotonic()
            logger.info(f"{place}  {self._status(step)}")
        for title, figures in scores.items():
            logger.info(f"{place}  {title}: {'  '.join(figures)}")

    def close(self) -> None:
        if self._live:
            self._bar.stop()

    def _status(self, step: int) -> str:
        parts = list(self._figures.values())
        if self._first:
            first_step, first_time = self._first
            if first_step < step < self._total_steps:
                seconds_per_step = (time.monotonic() - first_time) / (step - first_step)
                parts.append(f"{format_duration(seconds_per_step * (self._total_steps - step))} left")
        return "  ".join(parts)


def _scores_by_set(row: Row) -> dict[str, list[str]]:
    """Group `eval/SCORE` under "eval" and `eval/NAME/SCORE` under "eval NAME". Deeper keys are too many to show."""
    scores: dict[str, list[str]] = {}
    for key, value in row.items():
        *title, score = key.split("/")
        if key.startswith("eval/") and len(title) <= 2:
            scores.setdefault(" ".join(title), []).append(f"{score} {format_number(value)}")
    return scores
