"""Whole runs through the code that only a GPU takes, on a CPU and with real values."""

import numpy as np
import pytest
import torch

from bertscale import api
from bertscale.model.families.bert import BertConfig
from bertscale.model.families.modernbert import ModernBertConfig
from bertscale.pretrain.batches import collate
from bertscale.pretrain.initial_weights import fan_in_init, init_weights
from bertscale.train.compile.compilation import compile_modules, tracing_settings
from bertscale.train.compile.gradients import compute_gradients, relative_errors
from tests import planted, tiny
from tests.beside_cpu import SETTINGS, assert_follows_a_cpu
from tests.cuda_branches import cuda_branches, on_cuda_branches

CPU = torch.device("cpu")
SHAPES = [BertConfig(61, 32, 3, 2, 64), ModernBertConfig(61, 32, 4, 2, 48, local_attention=8)]
both_encoders = pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: shape.model_type)


def new_model(shape):
    torch.manual_seed(0)
    model = init_weights(shape, True)
    fan_in_init(model, shape)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "recipe=fast",
        "zero.stage=0 optimizer=lamb",
        "zero.stage=0 train.precision=fp16 deepspeed.fp16.initial_scale_power=8",
        "zero.stage=2 train.activation_checkpointing=true",
        "zero.stage=3 deepspeed.zero_optimization.param_persistence_threshold=0",
    ],
)
def test_a_run_follows_the_cpu_path_in_fp32(ranks, shards, tmp_path, settings):
    words = [*SETTINGS, f"data={shards}", "model.dropout=0", "train.precision=bf16", *settings.split()]
    ranks(2).each(on_cuda_branches, api.train, *words, output=tmp_path / "run")
    assert_follows_a_cpu(tmp_path / "run", ranks(1), words)


@pytest.mark.parametrize("fault", [planted.zero_attention, planted.wrong_window, planted.much_scaled_matmul])
def test_the_comparison_that_the_gpu_tests_use_fails_on_a_planted_fault(ranks, shards, tmp_path, fault):
    words = [*SETTINGS, f"data={shards}", "recipe=fast", "train.precision=bf16"]
    ranks(1).each(planted.with_fault, fault, on_cuda_branches, api.train, *words, output=tmp_path / "run")
    with pytest.raises(AssertionError):
        assert_follows_a_cpu(tmp_path / "run", ranks(1), words)


def test_a_run_with_dropout_resumes_bit_for_bit(ranks, shards, tmp_path):
    words = [*SETTINGS, f"data={shards}", "train.precision=bf16"]
    ranks(2).each(on_cuda_branches, api.train, *words, output=tmp_path / "unbroken")
    ranks(2).each(on_cuda_branches, api.train, *words, output=tiny.rewind(tmp_path / "unbroken", 3, tmp_path / "run"))
    tiny.assert_identical(tmp_path / "run", tmp_path / "unbroken")


@both_encoders
def test_in_training_the_compiled_model_has_no_graph_break_and_is_traced_once_for_all_sizes(shape):
    plain, compiled = (new_model(shape.with_dropout(0.1)).half() for _ in range(2))
    torch.compiler.reset()
    compile_modules(compiled, backend="aot_eager")  # with `fullgraph`, so a break raises
    rng = np.random.default_rng(0)
    with cuda_branches(), tracing_settings():
        for number, examples in enumerate([4, 2, 9, 31, 5]):
            batch = collate(tiny.make_examples(rng.integers(12, 20 + 9 * number, examples)), True)
            results = []
            for model in (compiled, plain):
                torch.manual_seed(number)
                with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                    results.append(compute_gradients(model, batch, CPU))
            assert relative_errors(*results)[0] < 5e-3
