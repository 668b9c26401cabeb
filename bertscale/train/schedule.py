"""The learning rate over a phase: a linear warm-up, then a decay to zero in one of three ways."""

import math
from dataclasses import dataclass

from bertscale.config.loop import StepConfig


@dataclass(frozen=True)
class Schedule:
    """A step's `index` counts from 0 within the phase."""

    steps: int
    warmup_steps: int
    settings: StepConfig

    @property
    def decay_start(self) -> int:
        """This many steps come before the learning rate starts to fall."""
        if self.settings.schedule != "wsd":
            return self.warmup_steps
        return max(self.warmup_steps, self.steps - math.ceil(self.settings.decay * self.steps))

    def lr_factor(self, index: int) -> float:
        """Return the share of the peak learning rate. It is never zero, which would waste a step."""
        if index < self.warmup_steps:
            return (index + 1) / self.warmup_steps
        left = min(1.0, (self.steps - index) / (self.steps - self.decay_start))
        return math.sin(left * math.pi / 2) ** 2 if self.settings.schedule == "cosine" else left

    def ends_stable_stretch(self, index: int) -> bool:
        """Under wsd, a run that is made longer goes on from this step."""
        return self.settings.schedule == "wsd" and index + 1 == self.decay_start
