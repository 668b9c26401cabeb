"""A run's identity: the settings and data that decide its result, by the names that a user knows them by."""

import dataclasses
from typing import Any

from bertscale.config.loop import LoopConfig
from bertscale.errors import UserError
from bertscale.runtime.cluster import Cluster
from bertscale.train.job import Job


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
        if changes := describe_changes(of_rank_zero, settings):
            raise UserError("This rank's settings or shards differ from rank 0's:\n" + "\n".join(changes.values()))

    cluster.on_every_rank(compare)


def describe_changes(before: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Describe each value of `before` that has changed. A new key is no change."""
    return {key: f"  {key}: {old} -> {now.get(key)}" for key, old in before.items() if now.get(key) != old}


def _section(name: str, settings: Any) -> dict[str, Any]:
    return {f"{name}.{key}": value for key, value in dataclasses.asdict(settings).items()}
