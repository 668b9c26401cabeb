"""One optimizer step on all ranks. Our code makes the host wait for the device once, for the gradient's norm."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bertscale.model.config import Shape
from bertscale.train.costs import Workload, training_flops
from bertscale.train.engine import Engine
from bertscale.train.hardware import Stopwatch, peak_memory, to_device
from bertscale.train.job import Batch
from bertscale.train.metrics import StepResult


@dataclass(frozen=True)
class Stepper:
    engine: Engine
    shape: Shape
    stopwatch: Stopwatch
    alive: Callable[[], None]  # called after each pass
    wishes: Callable[[], dict[str, bool]]  # what this rank wants all ranks to do after the step

    def step(self, feed: Iterator[list[tuple[Batch, bool]]], lr: float) -> StepResult:
        cluster, started = self.engine.cluster, time.perf_counter()
        batches = next(feed)
        data_wait = time.perf_counter() - started
        objectives = self._accumulate(batches)
        work = [Workload.of(batch) for batch, counts in batches if counts]
        tokens, flops = sum(part.tokens for part in work), sum(training_flops(self.shape, part) for part in work)
        wishes: dict[str, bool] = {}
        ranks: dict[str, np.ndarray] = {}

        def read_norm(norm: Tensor | float) -> float:
            """All else that the ranks tell each other comes with it."""
            wishes.update(self.wishes())
            costs = {"tokens": tokens, "flops": flops, "memory": peak_memory(cluster.device)}
            times = {"data_wait": data_wait, "busy": data_wait + self.stopwatch.take()}
            ranks.update(cluster.table({**objectives, **wishes, **costs, **times}, grad_norm=norm))
            return float(ranks["grad_norm"][0])

        applied = self.engine.step(lr, read_norm)
        return StepResult(
            applied=applied,
            lr=lr,
            grad_norm=float(ranks["grad_norm"][0]) if applied else math.nan,
            objectives={key: float(ranks[key].sum()) for key in objectives},
            wishes={wish for wish in wishes if ranks[wish].any()},
            tokens=int(ranks["tokens"].sum()),
            flops=float(ranks["flops"].sum()),
            seconds=time.perf_counter() - started,
            data_wait=float(ranks["data_wait"].max()),
            busy=ranks["busy"],
            memory=float(ranks["memory"].max()),
        )

    def _accumulate(self, batches: list[tuple[Batch, bool]]) -> Mapping[str, Tensor | float]:
        """Add up the gradient of the step's mean losses, and return this rank's sums."""
        cluster, names = self.engine.cluster, batches[0][0].num_targets()
        targets = {name: sum(batch.num_targets()[name] for batch, counts in batches if counts) for name in names}
        # Dividing by the whole step's count makes the gradient the same however the step is cut up.
        totals = dict(zip(names, cluster.sum(list(targets.values())).clamp(min=1).float(), strict=True))
        sums: dict[str, Tensor | float] = defaultdict(float, {f"{name}/targets": n for name, n in targets.items()})
        for batch, counts in batches:
            with self.stopwatch.running():
                scores = self.engine.forward(to_device(batch, cluster.device), training=True)
            self.engine.backward(counts * torch.stack([scores[name].loss / totals[name] for name in names]).sum())
            for name, score in scores.items():
                for key, value in score.sums(name).items():
                    sums[key] += counts * value
            self.alive()
        return sums
