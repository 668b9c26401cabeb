"""From the sums of some steps to a row of metrics.jsonl."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class StepResult:
    """Of all ranks, and known to each."""

    applied: bool  # False if the gradient was not finite, and the step was skipped
    lr: float
    grad_norm: float
    objectives: dict[str, float]  # NAME/loss, NAME/correct and NAME/targets, summed
    requests: set[str]  # those of any rank
    tokens: int
    flops: float
    seconds: float
    data_wait: float  # seconds, on the rank that waited longest
    busy: np.ndarray  # each rank's seconds of loading and forward passes; backward passes wait for each other
    memory: float  # peak bytes, on the rank with the most


def add(total: dict[str, float], sums: Mapping[str, float]) -> dict[str, float]:
    return {key: total.get(key, 0.0) + value for key, value in sums.items()}


def means(sums: Mapping[str, float]) -> dict[str, float]:
    """Each objective's loss and accuracy per target, and `loss`, their losses' sum. Fine-tuning's goes unnamed."""
    names = [key.removesuffix("/targets") for key in sums if key.endswith("/targets")]
    metrics: dict[str, float] = {}
    for name in names:
        prefix, targets = "" if name == "task" else f"{name}_", max(sums[f"{name}/targets"], 1)
        metrics["loss"] = metrics.get("loss", 0.0) + sums[f"{name}/loss"] / targets
        metrics[f"{prefix}loss"] = sums[f"{name}/loss"] / targets
        if f"{name}/correct" in sums:
            metrics[f"{prefix}accuracy"] = sums[f"{name}/correct"] / targets
    return metrics


def performance(steps: list[StepResult], peak_flops: float | None) -> dict[str, float]:
    """Over the time spent in steps: evaluation and saving are left out. `peak_flops` is the whole cluster's."""
    seconds = sum(step.seconds for step in steps)
    busy = np.sum([step.busy for step in steps], axis=0)
    metrics = {
        "tokens_per_second": sum(step.tokens for step in steps) / seconds,
        "step_seconds": seconds / len(steps),
        "data_wait": sum(step.data_wait for step in steps) / seconds,
        "slowest_rank": int(busy.argmax()),
        "slowest_rank_lag": float(busy.max() / busy.mean()),
        "memory_gb": steps[-1].memory / 1e9,
    }
    return metrics | ({"mfu": sum(step.flops for step in steps) / seconds / peak_flops} if peak_flops else {})


def under(section: str, metrics: Mapping[str, float]) -> dict[str, float]:
    return {f"{section}/{key}": value for key, value in metrics.items()}
