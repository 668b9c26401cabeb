"""Finding the checkpoint from which a job goes on with the run in its folder or its mirror."""

import dataclasses
import logging
from pathlib import Path

from bertscale.config.loop import LoopConfig
from bertscale.errors import UserError
from bertscale.train.checkpoint import results, run_folder, store
from bertscale.train.checkpoint.identity import Identity, describe_changes, identity
from bertscale.train.checkpoint.mirror import Mirror
from bertscale.train.checkpoint.mirror_folder import CLAIM
from bertscale.train.checkpoint.mirror_link import unlink_mirror
from bertscale.train.checkpoint.rewind import finish_rewind
from bertscale.train.checkpoint.same_run import check_same_run
from bertscale.train.checkpoint.store import Checkpoint
from bertscale.train.job import Job
from bertscale.train.progress import Progress

logger = logging.getLogger(__name__)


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
        is_extended = check_same_run(run, progress, job, config)
        store.set_aside_after(run, progress.step, "damaged")
        if is_extended and progress.before_decay is not None:
            checkpoint.tensors.clear()  # memory is to hold one checkpoint at a time
            checkpoint = read(progress.before_decay)
            checkpoint = checkpoint._replace(progress=_go_back_before_decay(run, checkpoint.progress, job, config))
        progress = results.keeping_results(checkpoint.progress, run)
        if is_extended or not results.was_final(progress):
            saved = store.sound_states(store.list_checkpoints(run)).values()
            progress = results.with_best_that_exists(progress, [*(mirror.saved_progress() if mirror else []), *saved])
        if progress.best_step and not config.checkpoint.keep_best:
            logger.info("The run has had checkpoint.keep_best=true, and goes on keeping its best step.")
        checkpoint = checkpoint._replace(progress=progress)
    elif (run / "model").exists():
        raise UserError(
            f"{run} holds a finished model but no checkpoint. To train on, use init={run}/model and a new output=."
        )
    (run / CLAIM).unlink(missing_ok=True)  # of a mirror that was copied; with it, a job could mirror to this folder
    run_folder.write_config(run, config)
    if mirror:
        mirror.take_over(_first_settings(job, config))
        logger.info(f"The run is mirrored to {mirror.folder.location}.")
    else:
        unlink_mirror(run)
    return checkpoint


def _first_settings(job: Job, config: LoopConfig) -> Identity:
    """Return the identity that a run begins with, less its length, which a budget in hours measures anew."""
    return {key: value for key, value in identity(job, config, 0).items() if key != job.phases[0].length_setting}


def _check_joins_same_run(mirror: Mirror, job: Job, config: LoopConfig) -> None:
    stored = mirror.settings_before_first_checkpoint()
    if stored and (changes := describe_changes(stored, _first_settings(job, config))):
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
