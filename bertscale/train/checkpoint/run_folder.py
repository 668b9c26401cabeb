"""Taking possession of a run folder, and making sure that this job may go on with what is in it."""

import dataclasses
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from bertscale import files
from bertscale.config.loop import LoopConfig
from bertscale.errors import UserError, check_format_version
from bertscale.locks import LockHeld, locked
from bertscale.runtime.cluster import Cluster
from bertscale.train import schedule
from bertscale.train.checkpoint import store
from bertscale.train.checkpoint.store import Progress
from bertscale.train.job import Job

FORMAT_VERSION = 1
CONFIG = "config.yaml"
LOCK = ".lock"
_SECONDS_TO_APPEAR = 70  # NFS may remember for a minute that a file is absent
logger = logging.getLogger(__name__)


def require_file_system(output: str) -> None:
    if "://" in output:
        raise UserError(f"output={output}: a run folder must be on a file system that every node has mounted.")


@contextmanager
def claim(output: str, cluster: Cluster, patience: float) -> Iterator[Path]:
    """The run folder as rank 0 sees it, locked for as long as this job lives, and known to be shared by all ranks."""
    with ExitStack() as held:
        run, token = cluster.on_rank_zero(lambda: held.enter_context(_locked(output)))
        cluster.on_every_rank(
            lambda: None if cluster.is_rank_zero else _await_token(run, token, min(patience, _SECONDS_TO_APPEAR))
        )
        yield run


@contextmanager
def _locked(output: str) -> Iterator[tuple[Path, str]]:
    require_file_system(output)
    run = Path(output).resolve()
    if not (run / LOCK).exists() and _stored_config(run) is None:
        files.require_empty(run)
    run.mkdir(parents=True, exist_ok=True)
    token = uuid.uuid4().hex
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(run / LOCK, note=token))
        except LockHeld as error:
            raise UserError(f"Another job ({error.holder}) is writing to {run}.") from None
        _stored_config(run)
        for folder in (run, run / "checkpoints"):
            files.sweep(folder)
        yield run, token


def _await_token(run: Path, token: str, patience: float) -> None:
    deadline = time.monotonic() + patience
    while not ((run / LOCK).exists() and token in (run / LOCK).read_text()):
        if time.monotonic() > deadline:
            raise UserError(
                f"{run} is not the folder that rank 0 sees. output= must be on storage that all nodes share."
            )
        time.sleep(0.2)


def _stored_config(run: Path) -> dict[str, Any] | None:
    """The config.yaml of a run of ours, if that is what `run` holds."""
    try:
        stored = yaml.safe_load((run / CONFIG).read_bytes())
    except (FileNotFoundError, NotADirectoryError, yaml.YAMLError):
        return None
    if not isinstance(stored, dict) or not {"format_version", "zero"} <= stored.keys():
        return None
    check_format_version(stored["format_version"], FORMAT_VERSION, str(run / CONFIG))
    return stored


def identity(job: Job, config: LoopConfig, step: int) -> dict[str, Any]:
    """What has decided the run up to `step`. Later phases, the cluster and the precision are free to change."""
    settings: dict[str, Any] = {
        "job": job.kind,
        "seed": config.seed,
        "model.architecture": job.encoder_config.model_type,
    }
    settings |= {"train.schedule": config.train.schedule, "train.decay": config.train.decay}
    settings |= {f"model.{key}": value for key, value in dataclasses.asdict(job.encoder_config).items()}
    settings |= {f"optimizer.{key}": value for key, value in dataclasses.asdict(config.optimizer).items()}
    for phase in job.phases[: job.locate(step)[0] + 1]:
        settings |= phase.identity
    return settings


def check_ranks_agree(job: Job, config: LoopConfig, cluster: Cluster) -> None:
    # Paths may differ from node to node. What they hold may not.
    sections = {name: getattr(config, name) for name in ("train", "zero", "checkpoint", "faults")}
    mine = {f"{name}.{key}": value for name, section in sections.items() for key, value in vars(section).items()}
    mine |= {"deepspeed": config.deepspeed, "phases": len(job.phases)} | identity(job, config, job.steps)
    first = cluster.on_rank_zero(lambda: mine)

    def compare() -> None:
        if changes := _changes(first, mine):
            raise UserError("This rank's settings or shards differ from rank 0's:\n" + "\n".join(changes.values()))

    cluster.on_every_rank(compare)


def resume_point(run: Path, job: Job, config: LoopConfig) -> Progress | None:
    """On rank 0: find where to go on from, refuse if this is another run, and only then write to the folder."""
    progress = None
    if found := store.latest_valid_checkpoint(run):
        progress = found[1]
        is_extended = _check_same_run(run, progress, job, config)
        store.set_aside_after(run, progress.step, "damaged")
        if is_extended and progress.before_decay is not None:  # the rate must not have fallen yet
            progress = store.verify(store.checkpoint_folder(run, progress.before_decay))
            store.set_aside_after(run, progress.step, "superseded")
            number, index = job.locate(progress.step)
            if index + 1 != schedule.decay_start(job.phases[number].steps, progress.warmup_steps, config.train):
                progress.before_decay = None  # the decay now starts later
    elif (run / "model").exists():
        raise UserError(
            f"{run} holds a finished model but no checkpoint. To train on, use init={run}/model and a new output=."
        )
    stored = {"format_version": FORMAT_VERSION} | dataclasses.asdict(config)
    files.write_text(run / CONFIG, yaml.safe_dump(stored, sort_keys=False, allow_unicode=True))
    return progress


def _check_same_run(run: Path, progress: Progress, job: Job, config: LoopConfig) -> bool:
    """Returns whether the run is now longer."""
    before, now = progress.identity, identity(job, config, job.steps)
    changes = _changes(before, now)
    # Only the phase that the run stands in can grow: the steps of an earlier one are behind it.
    length = next((phase.length_setting for phase in reversed(job.phases) if phase.length_setting in before), None)
    raised = changes.pop(length) if length in changes and now[length] > before[length] else None
    if changes:
        raise UserError(
            f"{run} holds a run at step {progress.step:,} that was started with other settings or data:\n"
            + "\n".join(changes.values())
            + "\nRestore them to resume it, or name a new output= folder."
        )
    if raised:
        logger.info(f"The run is extended, and its learning rate follows the longer schedule from here:\n{raised}")
    return bool(raised)


def _changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    return {key: f"  {key}: {old} -> {now.get(key)}" for key, old in before.items() if now.get(key) != old}
