"""`train.micro_batch_size=auto`: the size that fits on every rank."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from bertscale.config.loop import LoopConfig
from bertscale.ops.attention import has_flash
from bertscale.runtime.cluster import Cluster
from bertscale.runtime.hardware import DTYPES, device_name, usable_memory
from bertscale.train.estimates.memory import Footprint
from bertscale.train.job import Job, Phase


class MicroBatchSizes(NamedTuple):
    sizes: list[int]  # by phase
    automatic: dict[str, int]  # what `auto` has chosen in this run, by what it was chosen for


def choose_micro_batch_sizes(
    job: Job, config: LoopConfig, cluster: Cluster, earlier: Mapping[str, int]
) -> MicroBatchSizes:
    """Keep what `auto` chose `earlier` for the same cluster and settings, since dropout masks depend on it."""
    precision = cluster.agree_on_precision(config.train.precision)
    automatic = dict(earlier)
    sizes = []
    for phase in job.phases:
        size = phase.micro_batch_size
        if size == "auto":
            fits = _footprint(job, phase, config, cluster, precision).best_micro_batch(usable_memory(cluster.device))
            chosen_for = cluster.gather(_describe(phase, config, cluster, precision))[0]
            size = automatic.setdefault(chosen_for, min(cluster.gather(fits)))
        sizes.append(min(size, math.ceil(phase.batch_size / cluster.size)))
    return MicroBatchSizes(sizes, automatic)


def _footprint(job: Job, phase: Phase, config: LoopConfig, cluster: Cluster, precision: str) -> Footprint:
    return Footprint(
        job=job,
        phase=phase,
        zero=config.zero,
        activation_checkpointing=config.train.activation_checkpointing,
        precision=precision,
        ranks=cluster.size,
        device_type=cluster.device.type,
        has_flash=has_flash(cluster.device, DTYPES[precision], job.encoder_config.head_size),
    )


def _describe(phase: Phase, config: LoopConfig, cluster: Cluster, precision: str) -> str:
    """Checkpoints store this text, so its form must stay."""
    zero = config.zero
    where = f"{phase.max_length} {cluster.size} {device_name(cluster.device)} {precision}"
    how = f"{zero.stage} {zero.offload_optimizer} {zero.offload_parameters} {config.train.activation_checkpointing}"
    return f"{where} {how}"
