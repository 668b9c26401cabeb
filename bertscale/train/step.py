"""One optimizer step on all ranks. Our code makes the host wait for the device once, for the gradient's norm."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import Tensor

from bertscale.model.config import EncoderConfig
from bertscale.model.loss import sums_of, weighted_loss
from bertscale.runtime.hardware import Stopwatch, peak_memory, to_device
from bertscale.train.compile.cuda_graphs import CudaGraphs
from bertscale.train.estimates.costs import Workload, training_flops
from bertscale.train.job import Batch
from bertscale.train.metrics import StepResult
from bertscale.train.zero.engine import Engine


@dataclass(frozen=True)
class Stepper:
    engine: Engine
    graphs: CudaGraphs | None
    shape: EncoderConfig
    stopwatch: Stopwatch
    heartbeat: Callable[[], None]  # called after each pass
    requests: Callable[[], dict[str, bool]]  # what this rank wants all ranks to do after the step

    def step(self, feed: Iterator[list[tuple[Batch, bool]]], lr: float) -> StepResult:
        started = time.perf_counter()
        batches = next(feed)
        data_wait = time.perf_counter() - started
        objectives = self._accumulate(batches)

        work = [Workload.of(batch) for batch, counts in batches if counts]
        requests = self.requests()
        costs = {
            "tokens": sum(part.tokens for part in work),
            "flops": sum(training_flops(self.shape, part) for part in work),
            "memory": peak_memory(self.engine.cluster.device),
            "data_wait": data_wait,
            "busy": data_wait + self.stopwatch.take(),
        }
        update = self.engine.step(lr, {**objectives, **requests, **costs})
        by_rank = update.scalars
        return StepResult(
            applied=update.applied,
            lr=lr,
            grad_norm=update.grad_norm,
            objectives={key: float(by_rank[key].sum()) for key in objectives},
            requests={wish for wish in requests if by_rank[wish].any()},
            tokens=int(by_rank["tokens"].sum()),
            flops=float(by_rank["flops"].sum()),
            seconds=time.perf_counter() - started,
            data_wait=float(by_rank["data_wait"].max()),
            busy=by_rank["busy"],
            memory=float(by_rank["memory"].max()),
        )

    def _accumulate(self, batches: list[tuple[Batch, bool]]) -> dict[str, Tensor | float]:
        """Add up the gradient of the step's mean losses, and return this rank's sums."""
        cluster = self.engine.cluster
        targets: dict[str, int] = {}
        for batch, counts in batches:
            for name, count in batch.num_targets().items():
                targets[name] = targets.get(name, 0) + (count if counts else 0)
        # Dividing by the whole step's count makes the gradient the same however the step is cut up.
        totals = cluster.sum(list(targets.values())).clamp(min=1)
        weights = (self.engine.loss_factor / totals).float()
        sums: dict[str, Tensor | float] = {f"{name}/targets": count for name, count in targets.items()}
        for batch, counts in batches:
            for key, value in self._run(batch, weights if counts else 0 * weights).items():
                value = value if counts else 0 * value
                sums[key] = sums[key] + value if key in sums else value
            self.heartbeat()
        return sums

    def _run(self, batch: Batch, weights: Tensor) -> dict[str, Tensor]:
        """Run a micro-batch forward and backward. The stopwatch leaves out a pass that may wait for other ranks."""
        with self.stopwatch.running():
            if self.graphs:
                return self.graphs.run(batch, weights)
            scores = self.engine.forward(to_device(batch, self.engine.cluster.device), training=True)
        self.engine.backward(weighted_loss(scores, weights))
        return sums_of(scores)
