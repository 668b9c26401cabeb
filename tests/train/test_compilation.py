"""`train.compile` on a CPU: the result is the uncompiled one, and no fault of the compiler costs the run."""

import functools
import itertools
import os
from types import SimpleNamespace

import pytest

from bertscale.model.families.bert import BertConfig
from bertscale.model.pretraining import PretrainingModel
from bertscale.train.zero.optimizers import _parameter_groups
from tests import tiny
from tests.ranks import Command

WORDS = [*tiny.SETTINGS, "train.steps=4", "train.micro_batch_size=2"]


@pytest.fixture
def train(shards, tmp_path):
    def run(name, size, *settings, **options):
        words = [*WORDS, *settings, f"data={shards}", f"output={tmp_path / name}"]
        with Command(size, tmp_path / f"{name}.log", "train", *words, **options) as job:
            for rank in job.ranks:
                rank.join(900)
            assert job.statuses() == [0] * size, job.log.read_text()
        return job.log.read_text()

    return run


def draw_the_masks_of_torch():
    from bertscale.model import cpu_kernels

    cpu_kernels.has_own_dropout = lambda x: False


def test_with_dropout_inductor_gives_the_uncompiled_run(train, tmp_path):
    said = train("compiled", 1, "train.compile=true", prepare=draw_the_masks_of_torch)
    train("plain", 1, prepare=draw_the_masks_of_torch)
    assert "in fp32, compiled" in said and "warning" not in said
    for key in ("train/loss", "train/grad_norm", "eval/loss"):
        assert tiny.column(tmp_path / "compiled", key) == pytest.approx(tiny.column(tmp_path / "plain", key), rel=1e-4)


def use_backend(fault):
    """In place of Inductor, a backend that runs the graph as it is, and on rank 1 has the fault."""
    from bertscale.train.compile import compilation

    compile_modules = compilation.compile_modules

    def backend(graph, _):
        print("tracing", flush=True)
        if os.environ["RANK"] != "1" or fault is None:
            return graph.forward
        if fault == "error":
            raise RuntimeError("no C compiler was found")
        return lambda *inputs: [wrong_gradient(output) for output in graph.forward(*inputs)]

    def wrong_gradient(output):
        return 2 * output - output.detach() if output.is_floating_point() else output

    compilation.compile_modules = lambda model, options: compile_modules(model, backend=backend)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("error", "no C compiler was found"), ("gradient", "gives another result: the gradient is off")],
)
def test_after_a_fault_on_one_rank_all_go_on_uncompiled(train, tmp_path, fault, cause):
    said = train("run", 2, "train.compile=true", prepare=functools.partial(use_backend, fault))
    assert "warning: The run goes on uncompiled, since on rank 1" in said and cause in said
    train("plain", 2, "train.compile=false")
    tiny.assert_identical(tmp_path / "run", tmp_path / "plain")


@pytest.mark.parametrize("settings", ["zero.stage=2", "train.precision=bf16 train.activation_checkpointing=true"])
def test_nothing_is_compiled_once_the_steps_have_begun(train, settings):
    """A micro-batch of one example, and evaluation, fit none of the graphs."""
    prepare = functools.partial(use_backend, None)
    words = ["train.compile=true", "train.batch_size=5", "train.eval_every=2", *settings.split()]
    before, _, after = train("run", 2, *words, prepare=prepare).partition(", compiled, ZeRO stage")
    assert "tracing" in before and after and "tracing" not in after


def test_at_stage_3_the_setting_is_not_passed_over_in_silence(train):
    assert "warning: train.compile=true is not used at zero.stage=3" in train(
        "run", 1, "train.compile=true", "zero.stage=3"
    )


@pytest.mark.parametrize("width", [96, 312])
def test_the_small_bias_of_a_head_leaves_the_layers_weights_aligned(width):
    """A GPU's compiled kernels need each to start at a multiple of 16 bytes in its group's flat buffer."""
    model = PretrainingModel(BertConfig(64, width, 2, 2, 2 * width), next_sentence=True, match=True)
    in_layers = set(model.encoder.layers.parameters())
    for group in _parameter_groups(model, SimpleNamespace(name="muon", weight_decay=0.01)):
        starts = itertools.accumulate((parameter.numel() for parameter in group["params"]), initial=0)
        assert all(start % 8 == 0 for one, start in zip(group["params"], starts, strict=False) if one in in_layers)
