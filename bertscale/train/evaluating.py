"""Scoring the model between two steps, on all ranks."""

from collections.abc import Callable

from bertscale.model.loss import LossOutput
from bertscale.monitor.run import Monitor
from bertscale.runtime.feed import Batch, evaluator
from bertscale.runtime.stopping import StopRequest
from bertscale.train.job import Evaluation
from bertscale.train.setup import Setup


def evaluate_at(
    step: int, setup: Setup, monitor: Monitor | None, stop: StopRequest, heartbeat: Callable[[], None]
) -> Evaluation | None:
    """Return None if the step's phase has nothing to be scored on. Once a stop is overdue, all raise `Stopped`."""

    def forward(batch: Batch) -> dict[str, LossOutput]:
        heartbeat()
        if monitor:
            monitor.advance(step)  # a long evaluation is no stall
        return setup.engine.forward(batch, training=False)

    evaluate = setup.job.phase_at(step).evaluate
    if evaluate is None:
        return None
    micro_batch_size = setup.micro_batches.sizes[setup.job.locate(step).phase]
    return evaluate(evaluator(forward, setup.engine.cluster, micro_batch_size, heartbeat, lambda: stop.is_overdue))
