import dataclasses
import shlex
from pathlib import Path

import pytest
import torch

from bertscale import api
from bertscale.config.compose import compose
from bertscale.config.train import TrainConfig
from bertscale.errors import UserError
from bertscale.model import attention
from bertscale.model.config import new_shape
from bertscale.model.pretraining import PretrainingModel
from bertscale.train.batches import collate
from bertscale.train.hardware import to_device
from bertscale.train.memory import Footprint
from tests import oracle, tiny


def test_a_plan_foretells_the_parameters_tokens_and_flops_of_the_run(ranks, shards, tmp_path):
    words = [*tiny.SETTINGS, f"data={shards}", f"output={tmp_path}", "train.steps=26"]
    plan = api.plan(*words, "gpu=a100", "utilization=0.5")
    assert not list(tmp_path.iterdir())
    assert shlex.split(plan.command) == ["bertscale", "train", *words[:-2], words[-1], words[-2]]
    model = ranks(1).each(api.train, *words)[0].model

    [phase] = plan.phases
    assert plan.parameters == oracle.load(model).num_parameters()
    assert (phase.epochs, phase.tokens) == (7, pytest.approx(tiny.column(tmp_path, "train/tokens")[-1]))
    assert plan.hours == pytest.approx(phase.flops / (0.5 * 19.5e12) / 3600)


def test_a_run_in_the_output_folder_does_not_change_the_plan(start, shards):
    plan = api.plan(init=start, data=shards, gpu="h100", output=Path(__file__).parent / "version_1/run")
    assert plan.parameters == oracle.load(start).num_parameters()


def test_base_costs_about_six_flops_a_parameter_and_token(shards):
    [phase] = api.plan(data=shards, gpu="h100").phases
    in_layers = 12 * 12 * 768**2
    assert 0.9 < phase.flops / phase.tokens / (6 * in_layers) < 1, "a little less, for the narrowed last layer"


def test_each_stage_needs_less_memory_and_offloading_less_again(shards):
    def stages(*words):
        return api.plan("model=large", "gpu=t4", "num_gpus=16", *words, data=shards).phases[0].stages

    plain, offloaded = stages(), stages("zero.offload_optimizer=true")
    assert plain[0].memory > plain[1].memory > plain[2].memory > plain[3].memory > offloaded[3].memory
    assert plain[0].memory > 16 * 304e6, "weights, gradients and two moments"
    assert stages("train.activation_checkpointing=true")[1].largest_micro_batch > 4 * plain[1].largest_micro_batch


def test_the_printed_command_carries_the_settings_and_spans_the_nodes(tmp_path):
    data = tiny.make_shards(tmp_path / "my shards")
    settings = {"data": data, "recipe": "large_batch", "phases": {"long": {"data": data}}, "output": "run"}
    plan = api.plan("gpu=H100", "num_gpus=32", **settings)
    launcher, _, words = plan.command.partition(" launch/train.py ")
    assert launcher == "deepspeed --hostfile hostfile --num_nodes 4 --num_gpus 8"
    assert compose(TrainConfig, "train", shlex.split(words)) == compose(TrainConfig, "train", settings=settings)
    assert "phase 2   1,563 steps of 32,768" in str(plan) and "~ marks an estimate" in str(plan)


def test_an_unknown_gpu_is_refused_with_the_known_ones(shards):
    with pytest.raises(UserError, match=r"a100.*h100"):
        api.plan(data=shards, gpu="voodoo")


@pytest.mark.parametrize("recipe", ["paper", "fast"])
def test_the_estimate_for_cuda_covers_what_the_flash_path_saves_for_the_backward_pass(monkeypatch, recipe):
    """On meta tensors, which take that path and have sizes."""
    monkeypatch.setattr(attention, "_has_flash", lambda *_: True)
    config = compose(TrainConfig, "train", ["data=x", "output=y", "model=base", f"recipe={recipe}"])
    shape, rate = (
        dataclasses.replace(new_shape(config.model, tiny.TOKENIZER), vocab_size=30522),
        config.objective.mask_rate or 0.15,
    )
    with torch.device("meta"):
        model = PretrainingModel(shape, True).bfloat16()
    batch = collate(tiny.make_examples([512] * 64, targets=[round(512 * rate)] * 64), True)
    saved = set()
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.add(x.untyped_storage()) or x, lambda x: x):
        model(to_device(batch, torch.device("meta")))
    measured = sum(storage.nbytes() for storage in saved - {p.untyped_storage() for p in model.parameters()}) / 64
    assert 1 < Footprint(shape, config.zero, "bf16", 1, "cuda", False, 512, rate).activations() / measured < 1.35
