"""The rows of metrics.jsonl, each of which covers the steps since the one before."""

from bertscale.monitor.run import Monitor
from bertscale.train import metrics
from bertscale.train.job import Evaluation, loss_weights
from bertscale.train.metrics import StepResult
from bertscale.train.progress import Progress
from bertscale.train.setup import Setup


class Rows:
    """Every rank makes the rows, and only rank 0 has a `monitor` to log them to."""

    def __init__(self, setup: Setup, monitor: Monitor | None) -> None:
        self._setup = setup
        self._monitor = monitor
        self._unlogged: list[StepResult] = []

    def add(self, step: int, result: StepResult) -> None:
        self._unlogged.append(result)
        if self._monitor:
            self._monitor.advance(step)

    def training_row(self, progress: Progress) -> dict[str, float]:
        """Return the means since the last row. The losses' sums are in `progress`, so a restart loses none."""
        last = self._unlogged[-1]
        train = metrics.means(progress.unlogged or last.sums, loss_weights(self._setup.job.objectives))
        train["lr"] = last.lr
        train["grad_norm"] = last.grad_norm
        train["skipped_steps"] = progress.skipped_steps
        train["tokens"] = progress.tokens
        train |= metrics.under("tokens", progress.tokens_by_set)
        train["examples"] = progress.examples
        if loss_scale := self._setup.engine.loss_scale:
            train["loss_scale"] = loss_scale.value
        performance = metrics.performance(self._unlogged, self._setup.peak_flops)
        return metrics.under("train", train) | metrics.under("perf", performance)

    def log(self, step: int, row: dict[str, float], evaluation: Evaluation | None) -> None:
        if self._monitor:
            evaluation = evaluation or Evaluation({})
            self._monitor.log(step, row | metrics.under("eval", evaluation.metrics), evaluation.fills)
        self._unlogged = []
