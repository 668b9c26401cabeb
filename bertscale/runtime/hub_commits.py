"""Making all ranks take a Hub model from the same commit."""

from collections.abc import Callable
from typing import TypeVar

from bertscale import hub
from bertscale.runtime.cluster import Cluster

T = TypeVar("T")


def build_from_same_commits(cluster: Cluster, build: Callable[[], T]) -> T:
    """Run `build` on every rank. If a branch moved meanwhile, or the nodes' caches differ, run it again on rank 0's."""
    built = cluster.on_every_rank(build)
    by_rank = cluster.gather(hub.commits)
    if all(commits == by_rank[0] for commits in by_rank):
        return built
    hub.commits.update(by_rank[0])
    return cluster.on_every_rank(build)
