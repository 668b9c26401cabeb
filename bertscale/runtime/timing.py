"""Timing work on a device, which runs behind its host."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from bertscale.runtime.hardware import DTYPES, choose_precision


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds_of(action: Callable[[], object], device: torch.device) -> float:
    """Return the time that the device took for `action`."""
    synchronize(device)
    started = time.perf_counter()
    action()
    synchronize(device)
    return time.perf_counter() - started


def best_seconds(action: Callable[[], object], device: torch.device, repeats: int = 12) -> float:
    return min(seconds_of(action, device) for _ in range(repeats))


def measure_matmul_flops(device: torch.device, precision: str) -> float:
    """Return the rate of a large matmul. Random numbers draw more power than zeros do, and so run slower."""
    size = 8192 if device.type == "cuda" else 1024
    if precision not in ("fp32", choose_precision("auto", device)):  # an emulated type is very slow
        size //= 4
    matrix = torch.randn(size, size, device=device, generator=torch.Generator(device)).to(DTYPES[precision])
    return 2 * size**3 / best_seconds(lambda: matrix @ matrix, device)


def measure_memory_bytes(device: torch.device) -> float:
    """Return the bytes per second that a large copy reads and writes."""
    source = torch.ones(2**28 if device.type == "cuda" else 2**24, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / best_seconds(lambda: target.copy_(source), device, repeats=4)


class Stopwatch:
    """It adds up how long a device spends in some blocks, without making the host wait for it."""

    def __init__(self, device: torch.device) -> None:
        self._events: list[tuple[torch.cuda.Event, torch.cuda.Event]] | None = [] if device.type == "cuda" else None
        self._seconds = 0.0

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._events is None:
            started = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - started
        else:
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            start.record()
            yield
            end.record()
            self._events.append((start, end))

    def take(self) -> float:
        """Return the seconds of the blocks that have finished since the last call."""
        while self._events and self._events[0][1].query():
            start, end = self._events.pop(0)
            self._seconds += start.elapsed_time(end) / 1000
        seconds = self._seconds
        self._seconds = 0.0
        return seconds
