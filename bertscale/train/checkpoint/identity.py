"""A run's identity: the settings and data that decide its result, by the names that a user knows them by.

Two identities are of the same run if `describe_changes` finds nothing. A key that is absent stands for None, so a new
setting that is off by default needs no more than its key. Any other change to the keys needs a step in `upgrade`.
"""

import dataclasses
from typing import Any

from bertscale.config.loop import LoopConfig
from bertscale.errors import UserError
from bertscale.runtime.cluster import Cluster
from bertscale.train.job import Job

Identity = dict[str, Any]

VERSION = 3
NOT_RECORDED = "not recorded"  # in place of a value that an earlier version lacks and that could have been any

# `upgrade` gives these to the runs that began so, and each keeps its own. No new run has them.
SEPARATE_PHASES = "phases with data= are separate"  # each starts a new order, without lanes, and has its pair task
IGNORES_CLASS_NAMES = "names of classes are ignored"


def identity(job: Job, config: LoopConfig, step: int) -> Identity:
    """Return what has decided the run up to `step`. Later phases, the cluster and the precision are free to change."""
    return identity_of_phases(job, config, job.locate(step).phase + 1)


def identity_of_phases(job: Job, config: LoopConfig, count: int) -> Identity:
    settings = {
        "version": VERSION,
        "job": job.kind,
        "seed": config.seed,
        "model.architecture": job.encoder_config.model_type,
        "train.schedule": config.train.schedule,
        "train.decay": config.train.decay,
        **_section("model", job.encoder_config),
        **_section("optimizer", config.optimizer),
    }
    for phase in job.phases[:count]:
        settings |= phase.identity
    return {key: value for key, value in settings.items() if value is not None}


def upgrade(stored: Identity) -> Identity:
    """Bring a stored identity up to this version. Checkpoints and mirrors are read through this."""
    if not stored or stored.get("version") == VERSION:
        return stored
    upgraded = stored | {"version": VERSION}
    if stored.get("job") == "pretrain":
        upgraded[SEPARATE_PHASES] = True
        return upgraded

    upgraded["tokenizer"] = upgraded.pop("tokenizer, with its scores and frame", None)
    if "skip_labels" not in stored:  # version 1
        upgraded |= {"label_names": [], "skip_labels": [], "tokenizer": NOT_RECORDED, IGNORES_CLASS_NAMES: True}
    upgraded["encoding"], _, file_format = stored["encoding"].partition(", format=")
    upgraded["train_file"], _, limit = stored["train_file"].partition(", train_limit=")
    upgraded |= {"format": file_format or "auto", "train_limit": int(limit) if limit else None}
    return upgraded


def describe_changes(before: Identity, now: Identity) -> dict[str, str]:
    """Return a line for each key whose value differs."""
    changed = [key for key in before | now if before.get(key) not in (now.get(key), NOT_RECORDED)]
    return {key: f"  {key}: {before.get(key)} -> {now.get(key)}" for key in changed}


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
        if changes := describe_changes(of_rank_zero, settings):
            raise UserError("This rank's settings or shards differ from rank 0's:\n" + "\n".join(changes.values()))

    cluster.on_every_rank(compare)


def _section(name: str, settings: Any) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in dataclasses.asdict(settings).items()}
