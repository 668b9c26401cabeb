"""Deciding whether a job may go on with the run in its folder, and from which checkpoint."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from bertscale.config.loop import LoopConfig
from bertscale.errors import UserError
from bertscale.runtime.cluster import Cluster
from bertscale.train.checkpoint import history, run_folder, store
from bertscale.train.checkpoint.mirror import Mirror, unlink_mirror
from bertscale.train.checkpoint.rewind import finish_rewind, rewind_command
from bertscale.train.checkpoint.store import Checkpoint
from bertscale.train.job import Job
from bertscale.train.progress import Progress

# A later phase may differ in the settings whose keys have one of these parts.
_PHASE_SETTINGS = {"data", "mixture", "mixture_exponent", "steps", "batch_size", "mask_rate", "global_rope_theta"}
logger = logging.getLogger(__name__)


def identity(job: Job, config: LoopConfig, step: int) -> dict[str, Any]:
    """Return what has decided the run up to `step`. Later phases, the cluster and the precision are free to change."""
    settings = {
        "job": job.kind,
        "seed": config.seed,
        "model.architecture": job.encoder_config.model_type,
        "train.schedule": config.train.schedule,
        "train.decay": config.train.decay,
        **_section("model", job.encoder_config),
        **_section("optimizer", config.optimizer),
    }
    for phase in job.phases[: job.locate(step).phase + 1]:
        settings |= phase.identity | phase.optional_identity
    return settings


def check_ranks_agree(job: Job, config: LoopConfig, cluster: Cluster) -> None:
    """Paths may differ from node to node. What they hold may not."""
    settings: dict[str, Any] = {}
    for name in ("train", "zero", "checkpoint", "faults"):
        settings |= _section(name, getattr(config, name))
    settings |= {"deepspeed": config.deepspeed, "phases": len(job.phases)}
    settings |= identity(job, config, job.steps)
    settings |= {f"scored in phase {number}": phase.scored_on for number, phase in enumerate(job.phases, 1)}
    of_rank_zero = cluster.on_rank_zero(lambda: settings)

    def compare() -> None:
        if changes := _changes(of_rank_zero, settings):
            raise UserError("This rank's settings or shards differ from rank 0's:\n" + "\n".join(changes.values()))

    cluster.on_every_rank(compare)


def resume_point(run: Path, job: Job, config: LoopConfig, mirror: Mirror | None) -> Checkpoint | None:
    """Read the checkpoint to go on from, refuse if this is another run, and only then take the folder and the mirror.

    Call this on rank 0.
    """

    def read(step: int) -> Checkpoint:
        return mirror.read_checkpoint(step) if mirror else store.read(store.checkpoint_folder(run, step))

    finish_rewind(run)
    if mirror:
        _check_joins_same_run(mirror, job, config)
    steps = {*store.saved_steps(run), *(mirror.steps() if mirror else [])}
    checkpoint = store.first_intact(run, sorted(steps, reverse=True), read)
    if checkpoint:
        progress = checkpoint.progress
        is_extended = _check_same_run(run, progress, job, config)
        store.set_aside_after(run, progress.step, "damaged")
        if is_extended and progress.before_decay is not None:
            checkpoint.tensors.clear()  # memory is to hold one checkpoint at a time
            checkpoint = read(progress.before_decay)
            checkpoint = checkpoint._replace(progress=_go_back_before_decay(run, checkpoint.progress, job, config))
    elif (run / "model").exists():
        raise UserError(
            f"{run} holds a finished model but no checkpoint. To train on, use init={run}/model and a new output=."
        )
    run_folder.write_config(run, config)
    if mirror:
        mirror.take_over(_first_settings(job, config))
        logger.info(f"The run is mirrored to {mirror.folder.location}.")
    else:
        unlink_mirror(run)
    return checkpoint


def _first_settings(job: Job, config: LoopConfig) -> dict[str, Any]:
    """Return the identity that a run begins with, less its length, which a budget in hours measures anew."""
    return {key: value for key, value in identity(job, config, 0).items() if key != job.phases[0].length_setting}


def _check_joins_same_run(mirror: Mirror, job: Job, config: LoopConfig) -> None:
    if changes := _changes(mirror.settings_before_first_checkpoint(), _first_settings(job, config)):
        raise UserError(
            f"The mirror {mirror.folder.location} holds a run that was started with other settings or data:\n"
            + "\n".join(changes.values())
            + "\nRestore them to resume it, or name a new checkpoint.mirror."
        )


def _go_back_before_decay(run: Path, progress: Progress, job: Job, config: LoopConfig) -> Progress:
    """A wsd run that is made longer goes on from where its learning rate had not yet fallen."""
    step = progress.step
    store.set_aside_after(run, step, "superseded")
    position = job.locate(step)
    schedule = job.phases[position.phase].lr_schedule(progress.warmup_steps, config.train)
    if position.step_in_phase + 1 == schedule.decay_start:
        return progress
    return dataclasses.replace(progress, before_decay=None)  # the decay now starts later


def _check_same_run(run: Path, progress: Progress, job: Job, config: LoopConfig) -> bool:
    """Refuse any change but a longer phase, one that ends here for the next, or a learning rate after a rewind.

    Return whether the phase is longer.
    """
    begun = [phase for phase in job.phases if phase.length_setting in progress.identity]
    before: dict[str, Any] = {key: None for phase in begun for key in phase.optional_identity} | progress.identity
    now = identity(job, config, job.steps)
    changes = _changes(before, now)
    # Only the phase that the run stands in can change in length: the steps of an earlier one are behind it.
    length = begun[-1].length_setting if begun else None  # none has, in the folder of another kind of job
    steps_taken = progress.step - sum(phase.steps for phase in begun[:-1])
    ending = None
    extension = None
    if length in changes and now[length] > before[length]:
        extension = changes.pop(length)
    elif length in changes and now[length] == steps_taken and job.steps > progress.step:
        ending = changes.pop(length)
    lr_setting = begun[-1].lr_setting if begun else None
    new_lr = None
    if lr_setting in changes and history.since(progress, history.read(run)):
        new_lr = changes.pop(lr_setting)
    if changes:
        advice = ""
        if any(phase.lr_setting in changes for phase in begun):
            advice = _how_to_change_the_lr(config.output, progress.step, begun[-1].lr_setting)
        if length and job.kind == "pretrain" and any(_PHASE_SETTINGS & set(key.split(".")) for key in changes):
            advice += _how_to_add_a_phase(length, steps_taken, before[length])
        holder = f"{run} or its mirror" if config.checkpoint.mirror else run
        new = "a new output= folder and checkpoint.mirror" if config.checkpoint.mirror else "a new output= folder"
        raise UserError(
            f"{holder} holds a run at step {progress.step:,} that was started with other settings or data:\n"
            + "\n".join(changes.values())
            + f"\nRestore them to resume it, or name {new}."
            + advice
        )
    if new_lr and steps_taken < begun[-1].steps:
        logger.info(f"The run was rewound, and has another learning rate from here:\n{new_lr}")
    elif new_lr:
        later = "".join(f" {phase.lr_setting} is {phase.lr:g}." for phase in job.phases[len(begun) :])
        logger.warning(f"The new {lr_setting} changes nothing, since its phase ended at step {progress.step:,}.{later}")
    if ending:
        logger.info(f"The phase ends where it stopped, and the next one begins:\n{ending}")
    if extension:
        logger.info(f"The run is extended, and its learning rate follows the longer schedule from here:\n{extension}")
    return extension is not None


def _how_to_change_the_lr(output: str, step: int, setting: str) -> str:
    return (
        f"\nFrom step {step:,} on, {setting} and the learning rates of later phases may change after "
        f"`{rewind_command(output, step)}`. An earlier step frees those of its phase."
    )


def _how_to_add_a_phase(length: str, steps_taken: int, steps: int) -> str:
    advice = (
        "\nTo go on with other sets or settings, restore these and add a phase: phases.NAME.mixture.SET.data= (or "
        "phases.NAME.data=), with phases.NAME.steps, batch_size, micro_batch_size, lr and warmup."
    )
    if steps_taken >= steps:
        return advice
    in_place = ", in place of any train.tokens or train.hours" if length == "train.steps" else ""
    return f"{advice} To have it begin now, also set {length}={steps_taken}{in_place}."


def _section(name: str, settings: Any) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in dataclasses.asdict(settings).items()}


def _changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Describe each value of `before` that has changed. A new key is no change."""
    return {key: f"  {key}: {old} -> {now.get(key)}" for key, old in before.items() if now.get(key) != old}
