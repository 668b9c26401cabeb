"""Comparing a run in 16 bits, or on a GPU, with the same run on a CPU in fp32."""

import pytest
import torch
from safetensors.torch import load_file

from bertscale import api
from tests import tiny

# Heads of 16, which the flash kernel takes; weights large enough for attention to matter; and a narrow window.
MODEL = "model.hidden_size=32 model.intermediate_size=64 model.scaled_init=true model.local_attention=4"
SETTINGS = [
    *(word for word in tiny.SETTINGS if "precision" not in word),
    *MODEL.split(),
    *["model.num_hidden_layers=3", "train.micro_batch_size=3", "train.steps=6", "checkpoint.every=1"],
    *["checkpoint.keep=6", "optimizer.lr=0.003"],
]


def assert_follows_a_cpu(run, cpu, words, tolerance=0.04):
    """`cpu` is one rank. The first step's moments hold the whole gradient, which is compared weight by weight."""
    reference = run.with_name(f"{run.name}-on-a-cpu")
    cpu.each(api.train, *words, "train.precision=fp32", "train.compile=false", output=reference)
    found, wanted = (load_file(folder / "checkpoints/step-1/optimizer.safetensors") for folder in (run, reference))
    gradients = [name for name in wanted if name.startswith(("exp_avg/", "momentum/"))]
    gradients = [name for name in gradients if not name.endswith(("key.bias", "k_lin.bias"))]  # these are truly zero
    errors = torch.stack([(found[name] - wanted[name]).norm() for name in gradients])
    sizes = torch.stack([wanted[name].norm() for name in gradients])
    assert errors.norm() < tolerance * sizes.norm()
    assert (errors < 4 * tolerance * sizes).all(), dict(zip(gradients, (errors / sizes).tolist(), strict=True))
    for key in ("train/loss", "eval/loss"):
        assert tiny.column(run, key) == pytest.approx(tiny.column(reference, key), abs=tolerance)
    assert tiny.column(run, "train/tokens") == tiny.column(reference, "train/tokens")
