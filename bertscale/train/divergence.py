"""Stopping a run that has diverged, and saying how to go back."""

import math

from bertscale.config.loop import LoopConfig
from bertscale.errors import Diverged
from bertscale.monitor.alerts import Alert
from bertscale.train.checkpoint.rewind import rewind_command
from bertscale.train.job import Job
from bertscale.train.progress import Progress

# faults.max_high_steps=auto waits for this share of the run's steps, within these bounds.
_AUTO_SHARE = 0.05
_AUTO_MIN_STEPS = 50
_AUTO_MAX_STEPS = 2000


def has_diverged(progress: Progress, job: Job, config: LoopConfig) -> bool:
    """Say whether the loss has been high for too long, or is still high when no step is left to bring it back."""
    allowed = config.faults.max_high_steps
    if allowed is None:
        return False
    if allowed == "auto":
        allowed = min(max(round(_AUTO_SHARE * job.steps), _AUTO_MIN_STEPS), _AUTO_MAX_STEPS)
    watch = progress.loss_watch
    if progress.step < job.steps:
        return watch.high_steps >= allowed
    return watch.is_in_spike and not _scores_well(progress, job)


def high_loss_alert(progress: Progress) -> Alert:
    return Alert(progress.step, "Divergence", f"{_rise(progress)}, so the run stops.")


def high_loss_error(progress: Progress, job: Job, config: LoopConfig) -> Diverged:
    return Diverged(
        f"The run has diverged, and stops at step {progress.step:,} with no model exported: {_rise(progress)}.\n"
        f"{_how_to_go_back(progress, job, config)}\n"
        "If this loss is what you expect, go on from where it stopped by adding faults.max_high_steps=null."
    )


def not_finite_error(steps_in_a_row: int, progress: Progress, job: Job, config: LoopConfig) -> Diverged:
    return Diverged(
        f"{steps_in_a_row} steps in a row were not finite, so the run stops at step {progress.step:,}.\n"
        f"{_how_to_go_back(progress, job, config)} In fp16, train.precision=bf16 or fp32 may be enough."
    )


def _rise(progress: Progress) -> str:
    watch = progress.loss_watch
    onset = progress.step - watch.high_steps + 1
    if watch.limit is None:
        return f"the loss has not been finite since step {onset:,}"
    return f"the loss was about {watch.best:.3g}, and has been above {watch.limit:.3g} since step {onset:,}"


def _scores_well(progress: Progress, job: Job) -> bool:
    """A usual held-out loss at the last step shows that the last batches were odd, and that the weights are sound."""
    limit = progress.loss_watch.limit
    if limit is None or job.phases[-1].evaluate is None:
        return False
    if job.teacher:  # the limit is then on the scale of the distillation loss, which no evaluation has
        return False
    return progress.evaluation.get("loss", math.inf) <= limit


def _how_to_go_back(progress: Progress, job: Job, config: LoopConfig) -> str:
    watch = progress.loss_watch
    phase = job.phases[job.locate(progress.step - watch.high_steps).phase]  # whose update did the harm
    where = "the last good checkpoint" if watch.good_checkpoint else "the start, since no checkpoint is from before"
    command = rewind_command(config.output, watch.good_checkpoint)
    if config.checkpoint.mirror:
        command += f"\nor, if that folder is gone:\n  {rewind_command(config.checkpoint.mirror, watch.good_checkpoint)}"
    return (
        f"Go back to {where}:\n"
        f"  {command}\n"
        f"Then start the run as before, with a lower {phase.lr_setting} than {phase.lr:g}."
    )
