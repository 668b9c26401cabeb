"""Counting what a step asks of a GPU: kernel launches, waits for the device, and collectives.

A run of one step is subtracted from a longer one. Copies to and from the device count as launches.
"""

import inspect
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from bertscale import api

# Base's layers and proportions, with next to no arithmetic.
THIN_BASE = [
    *["model.hidden_size=8", "model.num_attention_heads=1", "model.intermediate_size=32", "train.precision=bf16"],
    *["model.max_position_embeddings=33", "train.eval_examples=0", "wandb.mode=disabled", "optimizer.clip=1e-6"],
]
_READS = {"cpu", "item", "tolist", "equal", "nonzero", "__bool__", "__float__", "__int__", "__index__"}
_COPIERS = {"upload", "__init__"}  # on a CPU, the copies that `Cluster.upload` and `_Exchange` make are no operators
_NO_KERNEL = ("empty", "new_empty", "_unsafe_view", "_local_scalar_dense", "lift_fresh", "_record_function", "set_")
# Operators that launch more than one kernel on CUDA.
_KERNELS = {"_flash_attention_backward": 3, "native_layer_norm_backward": 2, "embedding_dense_backward": 12}
# On a CPU one dropout is three operators, and on CUDA it is one.
_KERNELS |= {"bernoulli_": 0, "div_": 0}


class _Operators(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if operator.namespace == "c10d":
            self.counts["collectives"] += 1
        elif not operator.is_view and not name.startswith(_NO_KERNEL):
            self.counts["launches"] += _KERNELS.get(name, 1)
        return operator(*args, **kwargs or {})


class _Reads(TorchFunctionMode):
    """Notes the reads of a tensor's value that the packages in `readers` make."""

    def __init__(self, counts, readers):
        super().__init__()
        self.counts = counts
        self.readers = set(readers)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "to" and inspect.currentframe().f_back.f_code.co_name in _COPIERS:
            self.counts["launches"] += bool(kwargs and kwargs.get("non_blocking"))
        if function.__name__ in _READS:
            caller = Path(inspect.currentframe().f_back.f_code.co_filename)
            self.counts["waits"] += bool(self.readers & set(caller.parts[-4:-1]) and "tests" not in caller.parts[-3:])
        return function(*args, **kwargs or {})


@contextmanager
def _fast_path(counts):
    """Count the Triton kernels and the graphs of `tests/graphs.py`, and nothing that happens inside them."""
    graphs = sys.modules.get("tests.graphs")
    if graphs is None:
        yield
        return

    def counting(function, launches):
        def counted(*arguments, **keywords):
            before = counts.copy()
            with _disable_current_modes():
                result = function(*arguments, **keywords)
            counts.clear()
            counts.update(before, launches=launches)
            return result

        return counted

    with (
        mock.patch.object(graphs.GridExecutor, "__call__", counting(graphs.GridExecutor.__call__, 1)),
        mock.patch.object(graphs.Recorder, "replay", counting(graphs.Recorder.replay, 3)),  # torch sets seed and offset
    ):
        yield


def counts_per_step(*words, readers=("bertscale", "deepspeed")):
    totals = []
    for steps in (1, 1, 3):  # the first run fills caches
        counts = Counter()
        with tempfile.TemporaryDirectory() as run, _Reads(counts, readers), _Operators(counts), _fast_path(counts):
            api.train(*words, f"train.steps={steps}", output=run)
        totals.append(counts)
    return {name: (totals[2][name] - totals[1][name]) / 2 for name in ("launches", "waits", "collectives")}
