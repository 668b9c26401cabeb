"""Replaying a micro-batch's forward and backward pass as one CUDA graph.

A pass launches about 900 kernels, which can take a host longer than the GPU takes to run them. A graph launches them
all at once, but holds for one set of shapes only. So batches are padded to round sizes, and each size has its graph.
"""

import gc
import logging
import warnings
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bertscale.model.loss import sums_of, weighted_loss
from bertscale.runtime.feed import Batch
from bertscale.runtime.hardware import tensors_of, to_device
from bertscale.train.zero.flat_step import FlatStep

logger = logging.getLogger(__name__)

MAX_GRAPHS = 256  # a size that comes after these runs the same kernels, launched one by one


@dataclass(frozen=True)
class _Graph:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]  # a replay reads these, so each batch is copied into them
    sums: dict[str, Tensor]  # and it writes these


class CudaGraphs:
    """Runs micro-batches, and adds their gradients to the buffers of `flat_step`. The graphs share their memory."""

    def __init__(self, model: nn.Module, flat_step: FlatStep, device: torch.device) -> None:
        self._model = model
        self._flat_step = flat_step
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._graphs: dict[Hashable, _Graph] = {}
        self._max_graphs = MAX_GRAPHS

    def warm_up(self, batch: Batch, weights: Tensor) -> None:
        """Let the libraries set up for the capturing stream. Raise if a pass waits for the device, as no graph may."""
        batch = to_device(batch, self._device)
        with self._capturing_stream(), warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode("error")
            try:
                self._run(batch, weights)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        self._flat_step.is_empty = True

    def run(self, batch: Batch, weights: Tensor) -> dict[str, Tensor]:
        """Return the sums of the batch's losses and counts. `weights` multiply its objectives' losses."""
        if not self._model.training:
            self._model.train()
        inputs = [*tensors_of(batch), weights]
        key = (*(tensor.shape for tensor in inputs), batch.tokens.spans.max_length, self._flat_step.is_empty)
        if key not in self._graphs and len(self._graphs) < self._max_graphs:
            self._try_capture(key, batch, weights)
        if key not in self._graphs:
            return self._run(to_device(batch, self._device), weights)
        captured = self._graphs[key]
        for static, tensor in zip(captured.inputs, inputs, strict=True):
            static.copy_(tensor, non_blocking=True)
        captured.graph.replay()
        self._flat_step.is_empty = False
        return {name: value.clone() for name, value in captured.sums.items()}

    def close(self) -> None:
        """Free the graphs now. One that the garbage collector freed during a later capture would spoil that."""
        torch.cuda.synchronize(self._device)
        self._graphs.clear()
        self._max_graphs = 0

    def _run(self, batch: Batch, weights: Tensor) -> dict[str, Tensor]:
        outputs = self._model(batch)
        self._flat_step.backward(weighted_loss(outputs, weights))
        return sums_of(outputs)

    def _try_capture(self, key: Hashable, batch: Batch, weights: Tensor) -> None:
        was_empty = self._flat_step.is_empty
        try:
            self._graphs[key] = self._capture(to_device(batch, self._device), weights.clone())
        except RuntimeError as error:
            if not self._graphs:  # the first is captured before the run begins, by a caller that can do without
                raise
            reason = str(error).strip().partition("\n")[0]
            logger.warning(f"The run goes on without CUDA graphs, with the same results, since one failed: {reason}")
            self.close()
        self._flat_step.is_empty = was_empty  # capturing runs nothing

    def _capture(self, batch: Batch, weights: Tensor) -> _Graph:
        if not self._graphs:
            torch.cuda.empty_cache()  # a graph cannot use what earlier passes left in the allocator
        graph = torch.cuda.CUDAGraph()
        with self._capturing_stream(), _no_garbage_collection():
            # Loader threads go on pinning memory meanwhile, which the default mode would forbid.
            graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
            try:
                sums = self._run(batch, weights)
            except BaseException:
                with suppress(RuntimeError):  # it would only say that an earlier error spoilt the capture
                    self._end_capture(graph)
                raise
            self._end_capture(graph)
        return _Graph(graph, [*tensors_of(batch), weights], sums)

    def _end_capture(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
        except RuntimeError:  # torch then leaves the allocator and the generator capturing, and so unusable
            with suppress(RuntimeError):
                torch._C._cuda_endAllocateToPool(self._device.index, self._memory_pool)
            generator = torch.cuda.default_generators[self._device.index]
            generator.graphsafe_set_state(generator.clone_state())
            raise

    @contextmanager
    def _capturing_stream(self) -> Iterator[None]:
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            current.wait_stream(self._stream)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """A destructor may call CUDA in a way that a capture forbids."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
