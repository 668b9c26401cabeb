"""What would make a host wait for its GPU, or a rank for another. The calls are the same on a CPU, and seen there."""

import inspect
import itertools
from pathlib import Path
from unittest import mock

import pytest
from torch.overrides import TorchFunctionMode

from bertscale import api
from bertscale.train import optimizers
from tests import tiny

READS = {"cpu", "item", "tolist", "equal", "nonzero", "__bool__", "__float__", "__int__", "__index__"}


class Reads(TorchFunctionMode):
    """Those that the trainer makes, not DeepSpeed. The model's are tested on meta tensors."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        caller = inspect.currentframe().f_back.f_code
        if function.__name__ in READS and Path(caller.co_filename).parent.match("bertscale/train"):
            self.found.append(caller.co_name)
        return function(*args, **kwargs or {})


def reads_by_step(*words):
    from deepspeed import get_accelerator

    from bertscale.train.step import Stepper

    step, steps = Stepper.step, []

    def watched(*arguments):
        with Reads() as reads:
            steps.append(reads.found)
            return step(*arguments)

    def synchronize(*_):
        if "timer" in inspect.currentframe().f_back.f_code.co_filename:  # the others are ZeRO's, which it needs
            steps[-1].append("DeepSpeed's timer")

    with mock.patch.object(Stepper, "step", watched), mock.patch.object(get_accelerator(), "synchronize", synchronize):
        api.train(*words)
    return steps


@pytest.mark.parametrize(("stage", "optimizer"), [(0, "adamw"), (0, "muon"), (1, "lamb"), (2, "muon"), (3, "adamw")])
def test_a_step_of_several_passes_reads_from_the_device_once(ranks, shards, tmp_path, stage, optimizer):
    words = [f"data={shards}", f"output={tmp_path}", "train.steps=4", "train.micro_batch_size=2"]
    found = ranks(2).each(reads_by_step, *tiny.SETTINGS, *words, f"zero.stage={stage}", f"optimizer={optimizer}")
    assert found == [[["table"]] * 4] * 2


def muon_calls(*words):
    calls = []

    def noted(name):
        function = getattr(optimizers, name)
        return mock.patch.object(optimizers, name, lambda *arguments: calls.append(name) or function(*arguments))

    with noted("assemble"), noted("_orthogonalize"):
        api.train(*words)
    return calls


def test_under_muon_no_rank_waits_for_the_work_of_another(ranks, shards, tmp_path):
    words = [f"data={shards}", f"output={tmp_path}", "train.steps=1", "optimizer=muon", "zero.stage=1"]
    for calls in ranks(3).each(muon_calls, *tiny.SETTINGS, *words):
        assert [name for name, _ in itertools.groupby(calls)] == ["assemble", "_orthogonalize"]
