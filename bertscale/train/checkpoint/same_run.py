"""Refusing to resume with settings that would change a run's past. Three changes leave the past as it was."""

import logging
from dataclasses import dataclass
from pathlib import Path

from bertscale.config.loop import LoopConfig
from bertscale.errors import UserError
from bertscale.train.checkpoint import history
from bertscale.train.checkpoint.identity import describe_changes, identity_of_phases
from bertscale.train.checkpoint.rewind import rewind_command
from bertscale.train.job import Job, Phase
from bertscale.train.progress import Progress

# A later phase may differ in the settings whose keys have one of these parts.
_PHASE_SETTINGS = {"data", "mixture", "mixture_exponent", "steps", "batch_size", "mask_rate", "global_rope_theta"}
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Standing:
    """This is where a stored run stands among the job's phases. Only the phase that it stands in may change."""

    step: int
    earlier: list[Phase]
    phase: Phase
    later: list[Phase]
    stored_length: int  # of that phase, in the unit of its `length_setting`
    length: int  # as the job has it

    @property
    def steps_taken(self) -> int:
        """These are the steps of its phase."""
        return self.step - sum(phase.steps for phase in self.earlier)

    @property
    def is_extended(self) -> bool:
        return self.length > self.stored_length

    @property
    def ends_early(self) -> bool:
        """The phase is cut short at this very step, for the next to begin."""
        return self.steps_taken == self.length < self.stored_length and any(phase.steps for phase in self.later)


def changes_since(progress: Progress, job: Job, config: LoopConfig) -> dict[str, str]:
    """Describe how a job differs from the run that stored `progress`, in the phases which that run had begun."""
    begun = [number for number, phase in enumerate(job.phases, 1) if phase.length_setting in progress.identity]
    return describe_changes(progress.identity, identity_of_phases(job, config, max(begun, default=1)))


def check_same_run(run: Path, progress: Progress, job: Job, config: LoopConfig) -> bool:
    """Refuse any change but a longer phase, one that ends here for the next, or a learning rate after a rewind.

    Return whether the phase is longer.
    """
    begun = [phase for phase in job.phases if phase.length_setting in progress.identity]
    changes = changes_since(progress, job, config)
    if not begun:  # the folder is that of another kind of job
        raise UserError(_refusal(run, progress.step, config, changes))

    standing = _standing(progress, begun, job)
    new_length = None
    if standing.is_extended or standing.ends_early:
        new_length = changes.pop(standing.phase.length_setting)
    new_lr = None
    if standing.phase.lr_setting in changes and history.since(progress, history.read(run)):
        new_lr = changes.pop(standing.phase.lr_setting)
    if changes:
        raise UserError(_refusal(run, progress.step, config, changes) + _advice(changes, standing, job, config))

    if new_lr:
        _announce_lr(new_lr, standing)
    if new_length:
        _announce_length(new_length, standing)
    return standing.is_extended


def _standing(progress: Progress, begun: list[Phase], job: Job) -> _Standing:
    *earlier, phase = begun
    return _Standing(
        step=progress.step,
        earlier=earlier,
        phase=phase,
        later=job.phases[len(begun) :],
        stored_length=progress.identity[phase.length_setting],
        length=phase.identity[phase.length_setting],
    )


def _announce_lr(change: str, standing: _Standing) -> None:
    if standing.steps_taken < standing.phase.steps:
        logger.info(f"The run was rewound, and has another learning rate from here:\n{change}")
        return
    setting = standing.phase.lr_setting
    later = "".join(f" {phase.lr_setting} is {phase.lr:g}." for phase in standing.later)
    logger.warning(f"The new {setting} changes nothing, since its phase ended at step {standing.step:,}.{later}")


def _announce_length(change: str, standing: _Standing) -> None:
    if standing.is_extended:
        logger.info(f"The run is extended, and its learning rate follows the longer schedule from here:\n{change}")
    else:
        logger.info(f"The phase ends where it stopped, and the next one begins:\n{change}")


def _refusal(run: Path, step: int, config: LoopConfig, changes: dict[str, str]) -> str:
    holder = f"{run} or its mirror" if config.checkpoint.mirror else run
    new = "a new output= folder and checkpoint.mirror" if config.checkpoint.mirror else "a new output= folder"
    return (
        f"{holder} holds a run at step {step:,} that was started with other settings or data:\n"
        + "\n".join(changes.values())
        + f"\nRestore them to resume it, or name {new}."
    )


def _advice(changes: dict[str, str], standing: _Standing, job: Job, config: LoopConfig) -> str:
    advice = ""
    if any(phase.lr_setting in changes for phase in [*standing.earlier, standing.phase]):
        advice += _how_to_change_the_lr(standing, config.output)
    if job.kind == "pretrain" and any(_PHASE_SETTINGS & set(key.split(".")) for key in changes):
        advice += _how_to_add_a_phase(standing)
    return advice


def _how_to_change_the_lr(standing: _Standing, output: str) -> str:
    return (
        f"\nFrom step {standing.step:,} on, {standing.phase.lr_setting} and the learning rates of later phases may "
        f"change after `{rewind_command(output, standing.step)}`. An earlier step frees those of its phase."
    )


def _how_to_add_a_phase(standing: _Standing) -> str:
    advice = (
        "\nTo go on with other sets or settings, restore these and add a phase: phases.NAME.mixture.SET.data= (or "
        "phases.NAME.data=), with phases.NAME.steps, batch_size, micro_batch_size, lr and warmup."
    )
    if standing.steps_taken >= standing.stored_length:
        return advice
    setting = standing.phase.length_setting
    in_place = ", in place of any train.tokens or train.hours" if setting == "train.steps" else ""
    return f"{advice} To have it begin now, also set {setting}={standing.steps_taken}{in_place}."
