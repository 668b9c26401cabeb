"""`train.compile`: compile before the first step, compare with the uncompiled model, and never compile again."""

import logging
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.fx.experimental._config
from torch import nn

from bertscale.model import cpu_kernels
from bertscale.model.stack import encoder_of
from bertscale.runtime import hardware
from bertscale.runtime.feed import Batch
from bertscale.runtime.watchdog import excused
from bertscale.train.compile.gradients import Gradients, compute_gradients, describe_difference
from bertscale.train.estimates.step_time import Execution
from bertscale.train.zero.engine import Engine

logger = logging.getLogger(__name__)

_INDUCTOR_OPTIONS = {
    "fallback_random": True,  # torch's own dropout masks, so that the result can be compared; it is faster too
    "triton.mix_order_reduction_non_strict_mode": True,  # or the graph would hold only on one side of 4,096 tokens
}


class _Mismatch(Exception):
    """The compiled model cannot be trusted."""


@contextmanager
def compiled(engine: Engine, wanted: Execution, probes: list[Batch], precision: str) -> Iterator[Execution]:
    """Compile the engine's model for `probes`, or warn and leave it as it is on all ranks.

    Inside, a call that fits no compiled graph runs uncompiled, so that no rank compiles while the others wait.
    """
    if wanted == "compiled" and _compile_on_all_ranks(engine, probes, precision):
        with torch.compiler.set_stance("eager_on_recompile"):
            yield "compiled"
    else:
        yield "uncompiled"


def compile_modules(model: nn.Module, **arguments: Any) -> None:
    """Leave the sizes symbolic, so that micro-batches of every token count share a few graphs."""
    for module in _compilable(model):
        module.forward = torch.compile(module.forward, dynamic=True, fullgraph=True, **arguments)


@contextmanager
def tracing_settings() -> Iterator[None]:
    """Make the graphs that are traced inside hold for micro-batches of other sizes."""
    dynamo = torch._dynamo.config.patch(specialize_float=True, recompile_limit=64)
    # Sizes that happen to be equal in the first batch must not be taken to be equal always.
    shapes = torch.fx.experimental._config.patch(use_duck_shape=False)  # type: ignore[attr-defined]
    with dynamo, shapes:
        yield


def _compile_on_all_ranks(engine: Engine, probes: list[Batch], precision: str) -> bool:
    """Return whether that worked on every rank."""
    cluster = engine.cluster
    logger.info("Compiling the model, which takes about a minute. train.compile=false skips this.")
    with cpu_kernels.torch_dropout():
        expected = [_seeded_gradients(engine, batch) for batch in probes]
    fault = None
    try:
        with excused():  # the compiler works in other processes
            _compile(engine, probes, expected, precision)
    except _Mismatch as error:
        fault = str(error)
    except Exception as error:  # a compiler fails in many ways, and none of them is worth a run
        logger.debug("Compiling failed.", exc_info=True)
        first_paragraph = str(error).strip().partition("\n\n")[0]
        fault = f"compiling failed with {type(error).__name__}: {' '.join(first_paragraph.split())[:300]}"
    hardware.reset_peak_memory(cluster.device)  # the uncompiled passes needed more

    faults = cluster.gather(fault and f"on rank {cluster.rank} ({socket.gethostname()}) {fault}")
    if not any(faults):
        return True
    logger.warning(f"The run goes on uncompiled, since {next(filter(None, faults))}")
    for module in _compilable(_models(engine)):
        vars(module).pop("forward", None)
    return False


def _compile(engine: Engine, probes: list[Batch], expected: list[Gradients], precision: str) -> None:
    in_layers = [parameter for layer in encoder_of(engine.model).layers for parameter in layer.parameters()]
    if any(parameter.is_cuda and parameter.data_ptr() % 16 for parameter in in_layers):
        # The layers share their kernels, which would crash on weights that are aligned in one layer and not another.
        raise _Mismatch("the model's widths are not multiples of 8.")
    with tracing_settings():
        compile_modules(_models(engine), options=_INDUCTOR_OPTIONS)
        for batch, uncompiled in zip(probes, expected, strict=True):
            if difference := describe_difference(_seeded_gradients(engine, batch), uncompiled, precision):
                raise _Mismatch(f"the compiled model gives another result: {difference}.")


def _seeded_gradients(engine: Engine, batch: Batch) -> Gradients:
    hardware.seed_generators(0, engine.cluster.device)
    return compute_gradients(engine.model.train(), batch, engine.cluster.device, engine.teacher)


def _models(engine: Engine) -> nn.Module:
    return nn.ModuleList([engine.model, engine.teacher]) if engine.teacher else engine.model


def _compilable(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if getattr(module, "is_compilable", False)]
