"""Deciding whether a job may go on with the run in its folder, and from which checkpoint."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from bertscale.config.loop import LoopConfig
from bertscale.errors import UserError
from bertscale.runtime.cluster import Cluster
from bertscale.train.checkpoint import run_folder, store
from bertscale.train.job import Job
from bertscale.train.progress import Progress
from bertscale.train.schedule import Schedule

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
        settings |= phase.identity
    return settings


def check_ranks_agree(job: Job, config: LoopConfig, cluster: Cluster) -> None:
    """Paths may differ from node to node. What they hold may not."""
    settings: dict[str, Any] = {}
    for name in ("train", "zero", "checkpoint", "faults"):
        settings |= _section(name, getattr(config, name))
    settings |= {"deepspeed": config.deepspeed, "phases": len(job.phases)}
    settings |= identity(job, config, job.steps)
    of_rank_zero = cluster.on_rank_zero(lambda: settings)

    def compare() -> None:
        if changes := _changes(of_rank_zero, settings):
            raise UserError("This rank's settings or shards differ from rank 0's:\n" + "\n".join(changes.values()))

    cluster.on_every_rank(compare)


def resume_point(run: Path, job: Job, config: LoopConfig) -> Progress | None:
    """Find where to go on from, refuse if this is another run, and only then write to the folder. Call on rank 0."""
    progress = None
    if found := store.latest_valid_checkpoint(run):
        _, progress = found
        is_extended = _check_same_run(run, progress, job, config)
        store.set_aside_after(run, progress.step, "damaged")
        if is_extended and progress.before_decay is not None:
            progress = _go_back_before_decay(run, progress.before_decay, job, config)
    elif (run / "model").exists():
        raise UserError(
            f"{run} holds a finished model but no checkpoint. To train on, use init={run}/model and a new output=."
        )
    run_folder.write_config(run, config)
    return progress


def _go_back_before_decay(run: Path, step: int, job: Job, config: LoopConfig) -> Progress:
    """A wsd run that is made longer goes on from where its learning rate had not yet fallen."""
    progress = store.verify(store.checkpoint_folder(run, step))
    store.set_aside_after(run, step, "superseded")
    position = job.locate(step)
    schedule = Schedule(job.phases[position.phase].steps, progress.warmup_steps, config.train)
    if position.step_in_phase + 1 == schedule.decay_start:
        return progress
    return dataclasses.replace(progress, before_decay=None)  # the decay now starts later


def _check_same_run(run: Path, progress: Progress, job: Job, config: LoopConfig) -> bool:
    """Refuse any change but a longer run, and return whether the run is longer."""
    before = progress.identity
    now = identity(job, config, job.steps)
    changes = _changes(before, now)
    # Only the phase that the run stands in can grow: the steps of an earlier one are behind it.
    length = next((phase.length_setting for phase in reversed(job.phases) if phase.length_setting in before), None)
    extension = None
    if length in changes and now[length] > before[length]:
        extension = changes.pop(length)
    if changes:
        raise UserError(
            f"{run} holds a run at step {progress.step:,} that was started with other settings or data:\n"
            + "\n".join(changes.values())
            + "\nRestore them to resume it, or name a new output= folder."
        )
    if extension:
        logger.info(f"The run is extended, and its learning rate follows the longer schedule from here:\n{extension}")
    return extension is not None


def _section(name: str, settings: Any) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in dataclasses.asdict(settings).items()}


def _changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Describe each value of `before` that has changed. A new key is no change."""
    return {key: f"  {key}: {old} -> {now.get(key)}" for key, old in before.items() if now.get(key) != old}
