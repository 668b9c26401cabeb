"""Dealing examples out to ranks and passes, and loading them ahead of need."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch

from bertscale.model.loss import LossOutput
from bertscale.runtime.cluster import Cluster
from bertscale.runtime.hardware import pin, to_device
from bertscale.train.job import Batch, Evaluator, Load, Phase

T = TypeVar("T")
_THREADS = 8  # they hide an object store's latency
_PASSES_AHEAD = 16


class MicroBatchRange(NamedTuple):
    """One forward pass of one rank, over the positions from `start` up to `stop`."""

    start: int
    stop: int
    counts: bool  # False for a stand-in, run because ZeRO needs every rank to make the same number of passes


def count_micro_batches(examples: int, ranks: int, micro_batch_size: int) -> int:
    return -(-examples // (ranks * micro_batch_size))


def split_across_ranks(start: int, stop: int, cluster: Cluster, micro_batch_size: int) -> list[MicroBatchRange]:
    """This rank's share of the positions: one unbroken stretch, cut into passes of nearly equal size."""
    count = count_micro_batches(stop - start, cluster.size, micro_batch_size)
    parts = range(cluster.rank * count, (cluster.rank + 1) * count + 1)
    cuts = [start + (stop - start) * part // (count * cluster.size) for part in parts]
    return [
        MicroBatchRange(a, b, True) if a < b else MicroBatchRange(a, a + 1, False) for a, b in itertools.pairwise(cuts)
    ]


def share(phase: Phase, index: int, cluster: Cluster, micro_batch_size: int) -> list[MicroBatchRange]:
    """Of the phase's step `index`, from 0."""
    return split_across_ranks(index * phase.batch_size, (index + 1) * phase.batch_size, cluster, micro_batch_size)


def load_ahead(
    groups: Iterable[tuple[Load, list[MicroBatchRange]]], cluster: Cluster
) -> Generator[list[tuple[Batch, bool]], None, None]:
    """Each group's batches, and whether each counts. The next groups load while the caller works on this one."""

    def fetch(load: Load, part: MicroBatchRange) -> tuple[Batch, bool]:
        return pin(load(part.start, part.stop), cluster.device), part.counts

    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="loader")
    waiting: deque[list[Future[tuple[Batch, bool]]]] = deque()
    try:
        for load, passes in groups:
            waiting.append([pool.submit(fetch, load, part) for part in passes])
            while len(waiting) > 1 and (len(waiting) - 1) * len(passes) >= _PASSES_AHEAD:
                yield [future.result() for future in waiting.popleft()]
        while waiting:
            yield [future.result() for future in waiting.popleft()]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def evaluator(forward: Callable[[Batch], dict[str, LossOutput]], cluster: Cluster, micro_batch_size: int) -> Evaluator:
    """Spreads an evaluation over the ranks of `cluster`."""

    @torch.no_grad()
    def run(load: Load, count: int, keep: Callable[[Any, dict[str, LossOutput]], T]) -> list[T]:
        kept = []
        passes = split_across_ranks(0, count, cluster, micro_batch_size)
        for [(batch, counts)] in load_ahead(((load, [part]) for part in passes), cluster):
            scores = forward(to_device(batch, cluster.device))
            if counts:
                kept.append(keep(batch, scores))
        return list(itertools.chain.from_iterable(cluster.gather(kept)))

    return run
