"""Deciding whether a job is compiled."""

from bertscale.config.loop import LoopConfig
from bertscale.runtime.gpus import GPUS, Gpu
from bertscale.train.estimates.costs import Workload
from bertscale.train.estimates.step_time import Execution, StepModel, assumed_rates
from bertscale.train.job import Job

COMPILE_SECONDS = 60
_SAMPLE_EXAMPLES = 64


def gpu_step_model(job: Job, config: LoopConfig, gpu: Gpu | None, precision: str, ranks: int) -> StepModel:
    """Use assumed rates and not measured ones, so that `plan` and every start of a run choose alike."""
    rates = assumed_rates(gpu or GPUS["a100"], precision, nodes=1)
    return StepModel(job, config, precision, ranks, rates)


def choose_execution(job: Job, config: LoopConfig, micro_batch_sizes: list[int], gpu: StepModel | None) -> Execution:
    """`auto` compiles if that is expected to save twice what it costs. `gpu` is None on a CPU.

    It goes by the whole run and not by what is left of it, so that a resumed run decides alike.
    """
    setting = config.train.compile
    if setting is False or config.zero.stage == 3:
        return "uncompiled"
    if setting is True:
        return "compiled"
    if gpu is None:
        return "uncompiled"

    uncompiled_seconds = 0.0
    compiled_seconds = 0.0
    for phase, size in zip(job.phases, micro_batch_sizes, strict=True):
        sample = Workload.of(phase.load(0, min(phase.batch_size, _SAMPLE_EXAMPLES)))
        uncompiled_step = gpu.estimate(sample, phase.batch_size, size, "uncompiled").seconds
        compiled_step = gpu.estimate(sample, phase.batch_size, size, "compiled").seconds
        steps = phase.steps if job.hours is None else job.hours * 3600 / compiled_step
        uncompiled_seconds += steps * uncompiled_step
        compiled_seconds += steps * compiled_step
    return "compiled" if uncompiled_seconds - compiled_seconds > 2 * COMPILE_SECONDS else "uncompiled"
