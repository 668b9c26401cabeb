"""Being told to stop, hanging, losing a rank and running out of memory."""

import os
import re
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
import torch

from bertscale.errors import UserError
from bertscale.runtime.cluster import Cluster

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_SECONDS_TO_OUTLIVE_A_RANK = 10
_RESUME = "Run the same command again to resume from the last checkpoint."


class StopRequest:
    """It is true once this rank was signalled, or a launcher above it has gone. All ranks then save and exit.

    The `deepspeed` command does not pass signals on: it dies, and would leave its ranks running for days.
    """

    def __init__(self) -> None:
        self.signalled = False
        self._launchers = _launchers()

    def __bool__(self) -> bool:
        return self.signalled or not all(_is_alive(launcher) for launcher in self._launchers)


def _launchers() -> list[psutil.Process]:
    launchers = []
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            if not re.search(r"\b(deepspeed(\.launcher\.\w+)?|torchrun|torch\.distributed\.run)$", _program(process)):
                break
            launchers.append(process)
    return launchers


def _program(process: psutil.Process) -> str:
    """Return the script or module that a Python process runs."""
    return next((word for word in process.cmdline()[1:] if not word.startswith("-")), "")


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@contextmanager
def catching_signals(request: StopRequest) -> Iterator[None]:
    def note(number: int, frame: object) -> None:
        request.signalled = True

    handled = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in handled}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _ranks_on_this_node(cluster: Cluster) -> dict[int, psutil.Process]:
    """Return the processes of the other ranks that this one can see."""
    this = psutil.Process()
    found = {}
    for rank, (host, pid, started) in enumerate(cluster.gather((socket.gethostname(), this.pid, this.create_time()))):
        with suppress(psutil.Error):  # in another container, the number may name no process or another one
            if rank != cluster.rank and host == socket.gethostname() and psutil.Process(pid).create_time() == started:
                found[rank] = psutil.Process(pid)
    return found


@contextmanager
def watchdog(timeout: float, cluster: Cluster) -> Iterator[Callable[[], None]]:
    """End this process unless the function that this yields is called every `timeout` seconds.

    A rank that waits for a hung one sits in a collective, where no exception can reach it. Under NCCL so does one that
    waits for a dead one, so it gives up early if a rank on its node has died. Every rank must call this.
    """
    rank = cluster.rank
    neighbours = _ranks_on_this_node(cluster)
    progress = threading.Event()
    finished = threading.Event()

    def give_up(cause: str) -> None:
        print(f"bertscale: {cause} {_RESUME}", file=sys.__stderr__, flush=True)
        os._exit(1)

    def watch() -> None:
        tick = min(1.0, timeout / 4)
        idle = 0.0  # counted in ticks, not read off a clock, so that a suspended job does not wake up hung
        while not finished.wait(tick):
            idle = 0.0 if progress.is_set() else idle + tick
            progress.clear()
            if idle >= timeout:
                give_up(f"rank {rank} made no progress for {timeout:g} s (faults.timeout): it or another rank hangs.")
            for other, process in neighbours.items():
                if idle >= _SECONDS_TO_OUTLIVE_A_RANK and not _is_alive(process):
                    give_up(f"Another rank has died: rank {other}, which rank {rank} was waiting for.")

    threading.Thread(target=watch, name="watchdog", daemon=True).start()
    try:
        yield progress.set
    finally:
        finished.set()


@contextmanager
def explaining_faults() -> Iterator[None]:
    """Turn the errors of torch that are the machine's fault, not the program's, into messages."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        first_line = str(error).strip().partition("\n")[0][:300]
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in first_line:
            raise UserError(
                f"Out of memory ({first_line.partition('. ')[0]}). Lower train.micro_batch_size, which does not change "
                "the result; or set train.activation_checkpointing=true, a higher zero.stage, or "
                "zero.offload_optimizer=true. `bertscale plan` estimates what fits."
            ) from error
        if "NCCL" in str(error):  # its first line is the same for every cause
            raise UserError(
                f"NCCL failed. Set NCCL_DEBUG=INFO to see why, and try `bertscale check` on the same nodes. {_RESUME}\n"
                + str(error).strip()
            ) from error
        if isinstance(error, torch.distributed.DistError) or "gloo/transport" in first_line:
            raise UserError(f"Another rank has died or cannot be reached. {_RESUME} ({first_line})") from error
        raise
