"""On a GPU, reading a tensor's value stalls the host. The loop's reads are the same on a CPU, and are counted there."""

import inspect
from pathlib import Path
from unittest import mock

import pytest
from torch.overrides import TorchFunctionMode

from bertscale import api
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
    from bertscale.train.step import Stepper

    step, steps = Stepper.step, []

    def watched(*arguments):
        with Reads() as reads:
            steps.append(reads.found)
            return step(*arguments)

    with mock.patch.object(Stepper, "step", watched):
        api.train(*words)
    return steps


@pytest.mark.parametrize(("stage", "optimizer"), [(0, "adamw"), (0, "muon"), (1, "lamb"), (2, "muon"), (3, "adamw")])
def test_a_step_of_several_passes_reads_from_the_device_once(ranks, shards, tmp_path, stage, optimizer):
    words = [f"data={shards}", f"output={tmp_path}", "train.steps=3", "train.micro_batch_size=2"]
    found = ranks(2).each(reads_by_step, *tiny.SETTINGS, *words, f"zero.stage={stage}", f"optimizer={optimizer}")
    assert found == [[["table"]] * 3] * 2
