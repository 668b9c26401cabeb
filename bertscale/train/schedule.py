"""The learning rate over a phase: a linear rise, then a fall to zero in one of three ways."""

import math

from bertscale.config.loop import StepConfig


def lr_factor(index: int, steps: int, warmup_steps: int, settings: StepConfig) -> float:
    """The share of the peak rate at step `index`, from 0. No step has a rate of zero, which would waste it."""
    if index < warmup_steps:
        return (index + 1) / warmup_steps
    left = min(1.0, (steps - index) / (steps - decay_start(steps, warmup_steps, settings)))
    return math.sin(left * math.pi / 2) ** 2 if settings.schedule == "cosine" else left


def decay_start(steps: int, warmup_steps: int, settings: StepConfig) -> int:
    """How many steps come before the rate starts to fall."""
    if settings.schedule != "wsd":
        return warmup_steps
    return max(warmup_steps, steps - math.ceil(settings.decay * steps))
