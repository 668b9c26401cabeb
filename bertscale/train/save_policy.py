"""When a run saves. `checkpoint/retention.py` says which of the checkpoints then stay."""

import math
import time

from bertscale.config.loop import CheckpointConfig
from bertscale.train.bookkeeping import is_out_of_patience
from bertscale.train.job import Job
from bertscale.train.progress import Progress


class SavePolicy:
    """`last_step` is the step of the latest checkpoint, or 0."""

    def __init__(self, job: Job, config: CheckpointConfig, last_step: int) -> None:
        self._job = job
        self._config = config
        self.note_save(last_step)

    def note_save(self, step: int) -> None:
        self.last_step = step
        self._last_time = time.monotonic()

    @property
    def is_due_by_the_clock(self) -> bool:
        """The ranks' clocks differ, so a rank only asks for this save, and all get the request with the next step."""
        return time.monotonic() - self._last_time >= 60 * (self._config.minutes or math.inf)

    def should_save(self, progress: Progress, requests: set[str], skipped_in_a_row: int) -> bool:
        step = progress.step
        is_kept = step in (progress.before_decay, progress.best_step, *progress.milestones)
        is_end = self._job.ends_phase(step) or is_out_of_patience(progress, self._job)
        if is_kept or is_end or "stop" in requests:
            return True
        if skipped_in_a_row:  # a routine checkpoint would only push a good one out
            return False
        return step % self._config.every == 0 or "save" in requests
