"""The collectives that a step uses: their results on every rank, and their bandwidth."""

import torch

from bertscale.pretrain.check.report import Finding
from bertscale.runtime import timing
from bertscale.runtime.cluster import Cluster

_ADVICE = "Run again with NCCL_DEBUG=INFO, and see that NCCL_SOCKET_IFNAME and NCCL_IB_HCA name the right network."
_VALUES_PER_RANK = 1024
_TIMED_VALUES = {"cuda": 2**26, "cpu": 2**22}


def check_collectives(cluster: Cluster) -> tuple[Finding, float | None]:
    """Also return the bus bandwidth of an all-reduce in bytes per second, which is None on one rank."""
    if cluster.size == 1:
        return Finding("collectives", True, "one rank, so nothing is exchanged", _ADVICE), None
    wrong = _wrong_collectives(cluster)
    timed = torch.zeros(_TIMED_VALUES[cluster.device.type], device=cluster.device)
    seconds = max(cluster.gather(timing.best_seconds(lambda: cluster.sum_in_place(timed), cluster.device, 5)))
    bandwidth = 2 * timed.nbytes * (1 - 1 / cluster.size) / seconds
    detail = (
        f"wrong values from {', '.join(wrong)}" if wrong else f"right values; all-reduce at {bandwidth / 1e9:.3g} GB/s"
    )
    return Finding("collectives", not wrong, detail, _ADVICE), bandwidth


def _wrong_collectives(cluster: Cluster) -> list[str]:
    """Rank r contributes the values `base + r`. They are small integers, so every sum is exact."""
    rank = cluster.rank
    size = cluster.size
    base = (torch.arange(size * _VALUES_PER_RANK, device=cluster.device) % 251).float()
    total = size * base + size * (size - 1) // 2
    senders = torch.arange(size, device=cluster.device).repeat_interleave(_VALUES_PER_RANK)

    summed = cluster.sum_in_place(base + rank)
    scattered = base + rank
    cluster.reduce_scatter(scattered)
    gathered = base + rank
    cluster.all_gather(gathered)
    exchanged = cluster.all_to_all(base + rank, [_VALUES_PER_RANK] * size, [_VALUES_PER_RANK] * size)
    is_right = {
        "all-reduce": summed.equal(total),
        "reduce-scatter": cluster.partition(scattered).equal(cluster.partition(total)),
        "all-gather": gathered.equal(base + senders),
        "all-to-all": exchanged.equal(cluster.partition(base).repeat(size) + senders),
    }
    return [name for name, right in is_right.items() if not right]
