"""The ranks of one job, and the few things that they do together outside DeepSpeed."""

import atexit
import logging
import os
import socket
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from bertscale import rank_env
from bertscale.config.loop import Precision
from bertscale.errors import UserError
from bertscale.runtime.hardware import allowed_cores, choose_precision, local_device
from bertscale.runtime.rendezvous import open_store

logger = logging.getLogger(__name__)

T = TypeVar("T")
# The watchdog keeps the time. Torch's own limit is this much later, so that it spares ranks that wait for a busy one.
_SECONDS_FOR_A_BUSY_RANK = 1800
_MIN_CORES_PER_GPU = 4  # for the step, NCCL's threads and the loader's


class Waits:
    """Tells the watchdog when this rank waits for the others. NCCL spins meanwhile, which would pass for work."""

    def __init__(self) -> None:
        self.is_under_way = False
        self.finished = 0

    @contextmanager
    def for_ranks(self) -> Iterator[None]:
        self.is_under_way = dist.is_initialized() and dist.get_world_size() > 1
        try:
            yield
            if torch.cuda.is_initialized():  # so far the collective may only have been queued
                torch.cuda.current_stream().synchronize()
            self.finished += 1
        finally:
            self.is_under_way = False


waits = Waits()


@dataclass(frozen=True)
class Cluster:
    """A cluster is the ranks of a job. All must make the same calls on it, in the same order."""

    rank: int
    size: int
    device: torch.device

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def sum(self, values: list[float]) -> torch.Tensor:
        """Add up `values` over the ranks. The sums stay on the device, so that the host does not wait."""
        return self.sum_in_place(self.upload(values))

    def sum_in_place(self, tensor: torch.Tensor) -> torch.Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def partition(self, flat: torch.Tensor) -> torch.Tensor:
        """Return a view of this rank's part of a tensor that divides evenly among the ranks."""
        return flat.view(self.size, -1)[self.rank]

    def reduce_scatter(self, flat: torch.Tensor) -> None:
        """Add up `flat` over the ranks, in place. Only this rank's partition is sure to hold the sum."""
        if dist.get_backend() == "gloo":  # its own reduce-scatter is an all-reduce of a copy
            self.sum_in_place(flat)
        else:
            dist.reduce_scatter_tensor(self.partition(flat), flat)

    def all_gather(self, flat: torch.Tensor) -> None:
        """Fill the other ranks' partitions of `flat` with their values, in place."""
        if self.size > 1:
            dist.all_gather_into_tensor(flat, self.partition(flat))

    def broadcast(self, tensor: torch.Tensor) -> None:
        """Fill `tensor` with rank 0's values, in place."""
        if self.size > 1:
            with waits.for_ranks():
                dist.broadcast(tensor, src=0)

    def all_to_all(self, sent: torch.Tensor, send_sizes: list[int], receive_sizes: list[int]) -> torch.Tensor:
        """Send a stretch of `sent` to each rank, and return the stretches that the ranks sent here."""
        if self.size == 1:
            return sent
        received = sent.new_empty(sum(receive_sizes))
        dist.all_to_all_single(received, sent, receive_sizes, send_sizes)
        return received

    def upload(self, values: Sequence[float]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float64).to(self.device, non_blocking=True)

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            with waits.for_ranks():
                dist.all_gather_object(values, value)
        return values

    def on_every_rank(self, action: Callable[[], T]) -> T:
        """Run `action` on every rank. If it is refused on any, it is refused on all, so that none is left waiting."""
        result: Any = None
        refusal = None
        try:
            result = action()
        except (UserError, OSError) as error:
            refusal = str(error)
        for rank, (reason, host) in enumerate(self.gather((refusal, socket.gethostname()))):
            if reason:
                raise UserError(f"On rank {rank} ({host}): {reason}" if rank else reason)
        return result

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0, and give all ranks its result or its refusal."""
        result: Any = self.on_every_rank(action if self.is_rank_zero else lambda: None)
        return self.gather(result)[0]

    def agree_on_precision(self, wanted: Precision) -> str:
        """Rank 0 decides what `auto` means, since the nodes may differ."""
        return self.on_rank_zero(lambda: choose_precision(wanted, self.device))

    def abandon(self) -> None:
        """Call this after a fault. NCCL's orderly exit may wait for ranks that are themselves waiting for this one."""
        if self.device.type == "cuda":
            atexit.unregister(_leave)


def join_cluster(timeout: float) -> Cluster:
    """Meet the other ranks that the launcher started; without a launcher, be the only one."""
    rank_env.become_rank()
    device = local_device()
    os.environ.setdefault("LOCAL_RANK", "0")  # DeepSpeed insists on it
    if not dist.is_initialized():
        size = launcher_size()
        rank = int(os.environ.get("RANK", 0)) if size > 1 else 0
        limit = timedelta(seconds=timeout + _SECONDS_FOR_A_BUSY_RANK)
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=open_store(rank, size, limit), rank=rank, world_size=size, timeout=limit)
        atexit.register(_leave)
    cluster = Cluster(dist.get_rank(), dist.get_world_size(), device)
    if device.type == "cuda":
        warn_of_few_cores(cluster.gather((socket.gethostname(), allowed_cores())))
    return cluster


def warn_of_few_cores(places: Sequence[tuple[str, set[int]]]) -> None:
    """`places` has each rank's host, and the cores that it may run on. Ranks that have the same cores share them."""
    sharers = Counter((host, frozenset(cores)) for host, cores in places)
    share, host = min((len(cores) / count, host) for (host, cores), count in sharers.items())
    if share < _MIN_CORES_PER_GPU:
        logger.warning(
            f"A rank on {host} has {share:.2g} of the {_MIN_CORES_PER_GPU} cores that it needs to keep its GPU busy. "
            "Give srun itself --cpus-per-task=8, or mpirun --bind-to none."
        )


def launcher_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
