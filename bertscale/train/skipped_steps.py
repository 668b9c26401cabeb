"""Counting the steps in a row that were skipped, because their loss or gradient was not finite."""

import logging
from dataclasses import dataclass

from bertscale.train.metrics import StepResult
from bertscale.train.zero.internals import LossScale

logger = logging.getLogger(__name__)


@dataclass
class SkippedSteps:
    """No checkpoint stores the count, so it begins again at each start."""

    limit: int
    in_a_row: int = 0

    @property
    def are_too_many(self) -> bool:
        return self.in_a_row >= max(self.limit, 1)

    def add(self, step: int, result: StepResult, loss_scale: LossScale | None) -> None:
        """Take in the next step. One that fp16 skips while it finds its loss scale does not count."""
        is_finding_scale = loss_scale is not None and loss_scale.value > 1 and result.has_finite_loss
        if result.applied:
            self.in_a_row = 0
        elif not is_finding_scale:
            self.in_a_row += 1
            logger.warning(f"Step {step:,} was skipped: its loss or gradient is not finite.")
