"""Splitting examples among ranks and micro-batches, and loading them ahead of need."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from bertscale.model.loss import LossOutput
from bertscale.model.packing import Packed
from bertscale.runtime.cluster import Cluster
from bertscale.runtime.hardware import pin, to_device

T = TypeVar("T")
_THREADS = 8  # they hide an object store's latency
_MICRO_BATCHES_AHEAD = 16


class Batch(Protocol):
    """A batch is a `NamedTuple` of tensors, which the model maps to a `LossOutput` for each objective."""

    @property
    def tokens(self) -> Packed: ...

    @property
    def tokens_by_set(self) -> dict[str, int] | None:
        """In a mixture, this has every set of the phase, with how many of the tokens came from it."""

    def num_targets(self) -> dict[str, int]:
        """Count each objective's targets. Its summed loss is divided by their total over the step."""


Load = Callable[[int, int], Batch]
"""It loads the examples from one position up to another. It is a pure function, called from several threads."""


class MicroBatchRange(NamedTuple):
    """One forward pass of one rank takes the positions from `start` up to `stop`."""

    start: int
    stop: int
    is_dummy: bool  # a dummy counts for nothing, and is run because ZeRO needs all ranks to make as many passes


class MicroBatch(NamedTuple):
    batch: Batch
    is_dummy: bool


Feed = Generator[list[MicroBatch], None, None]
"""It yields this rank's micro-batches for one step after another."""


class Evaluator(Protocol):
    def __call__(
        self, load: Load, count: int, keep: Callable[[Any, dict[str, LossOutput]], T], relative_length: float = 1.0
    ) -> list[T]:
        """Run the model on positions 0 to `count`, each once over all ranks.

        Every rank gets what `keep` returned for each micro-batch, in order. That must hold no device tensors.
        `relative_length` is the length of these examples over that which the micro-batch size was chosen for: a
        micro-batch takes that many times fewer of them.
        """


def count_micro_batches(examples: int, ranks: int, micro_batch_size: int) -> int:
    """Count the micro-batches that each rank needs."""
    return math.ceil(examples / (ranks * micro_batch_size))


def split_across_ranks(start: int, stop: int, cluster: Cluster, micro_batch_size: int) -> list[MicroBatchRange]:
    """Return this rank's share of the positions: one unbroken stretch, cut into nearly equal micro-batches."""
    examples = stop - start
    per_rank = count_micro_batches(examples, cluster.size, micro_batch_size)
    boundaries = range(cluster.rank * per_rank, (cluster.rank + 1) * per_rank + 1)
    cuts = [start + examples * boundary // (per_rank * cluster.size) for boundary in boundaries]
    ranges = []
    for first, end in itertools.pairwise(cuts):
        if first < end:
            ranges.append(MicroBatchRange(first, end, is_dummy=False))
        else:  # no example is left for it, so it borrows the next one
            ranges.append(MicroBatchRange(first, first + 1, is_dummy=True))
    return ranges


def load_ahead(groups: Iterable[tuple[Load, list[MicroBatchRange]]], cluster: Cluster) -> Feed:
    """Yield each group's micro-batches. The next groups load while the caller works on this one."""

    def fetch(load: Load, positions: MicroBatchRange) -> MicroBatch:
        batch = load(positions.start, positions.stop)
        return MicroBatch(pin(batch, cluster.device), positions.is_dummy)

    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="loader")
    waiting: deque[list[Future[MicroBatch]]] = deque()
    try:
        for load, ranges in groups:
            waiting.append([pool.submit(fetch, load, positions) for positions in ranges])
            while (len(waiting) - 1) * len(ranges) >= _MICRO_BATCHES_AHEAD:
                yield [future.result() for future in waiting.popleft()]
        while waiting:
            yield [future.result() for future in waiting.popleft()]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def evaluator(forward: Callable[[Batch], dict[str, LossOutput]], cluster: Cluster, micro_batch_size: int) -> Evaluator:
    """Return an evaluator that spreads its examples over the ranks of `cluster`."""

    @torch.no_grad()
    def run(
        load: Load, count: int, keep: Callable[[Any, dict[str, LossOutput]], T], relative_length: float = 1.0
    ) -> list[T]:
        kept = []
        ranges = split_across_ranks(0, count, cluster, max(1, int(micro_batch_size / relative_length)))
        for [micro_batch] in load_ahead(((load, [positions]) for positions in ranges), cluster):
            outputs = forward(to_device(micro_batch.batch, cluster.device))
            if not micro_batch.is_dummy:
                kept.append(keep(micro_batch.batch, outputs))
        return list(itertools.chain.from_iterable(cluster.gather(kept)))

    return run
