"""What a step of Base costs the host, beside release 1: kernel launches, waits for the device, and time.

    python benchmarks/step_overhead.py

It needs a git checkout and no GPU. Both sides run `bertscale train` in bf16 at the default stage, uncompiled, through
the branches that a GPU takes. The model has Base's twelve layers, a width of 8 and a batch of five tokens.
Launches are counted from the operators that are called; a GPU's libraries add some kernels of their own to both sides.
Host time is the CPU time of the training thread from one update to the next. The two sides take turns.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASE_1 = "ba7bd01"
ROUNDS = 3
TIMED_STEPS = 300


def measure(source: str, shards: str) -> dict[str, float]:
    """Measure the bertscale that lies in the folder `source`."""
    sys.path[:0] = [source, str(ROOT)]
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from bertscale import api
    from bertscale.model import attention
    from tests.step_counts import THIN_BASE, counts_per_step

    def forward(query: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor, ...]:
        return torch.zeros_like(query), *(torch.empty(0) for _ in range(4))

    def backward(_: torch.Tensor, *inputs: torch.Tensor, **__: object) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.zeros_like, inputs[:3]))

    flash = torch.library.Library("aten", "IMPL")
    flash.impl("_flash_attention_forward", forward, "CPU")
    flash.impl("_flash_attention_backward", backward, "CPU")
    attention._has_flash = lambda *_: True
    torch.Tensor.is_cpu = property(lambda _: False)
    torch.backends.mkldnn.enabled = False
    torch.set_num_threads(1)

    settings = [*THIN_BASE, f"data={shards}", "train.batch_size=1"]
    adamw = counts_per_step(*settings)
    muon = counts_per_step(*settings, "optimizer=muon")
    clock = []
    register_optimizer_step_post_hook(lambda *_: clock.append(time.thread_time()))
    with tempfile.TemporaryDirectory() as run:
        api.train(*settings, f"train.steps={TIMED_STEPS}", output=run)
    seconds = statistics.median(later - earlier for earlier, later in itertools.pairwise(clock))
    return {
        "kernel launches": adamw["launches"],
        "waits for the device": adamw["waits"],
        "host time, ms": 1000 * seconds,
        "launches that Muon adds": muon["launches"] - adamw["launches"],
    }


def measure_apart(source: Path, shards: str) -> dict[str, float]:
    environment = os.environ | {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "-1"}  # as the command tunes it
    done = subprocess.run([sys.executable, __file__, source, shards], capture_output=True, text=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    import numpy as np

    from bertscale.pretrain.synthetic import synthetic_tokenizer, write_synthetic_shards

    with tempfile.TemporaryDirectory() as old:
        shards = write_synthetic_shards(Path(old, "shards"), synthetic_tokenizer(61), np.full(1024, 5))
        archive = subprocess.run(["git", "archive", RELEASE_1], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
        rounds = [(measure_apart(Path(old), shards), measure_apart(ROOT, shards)) for _ in range(ROUNDS)]
    print(f"{'a step of Base':<26}{'release 1':>10}{'now':>10}{'ratio':>8}")
    for name in rounds[0][0]:
        before = statistics.median(old[name] for old, _ in rounds)
        now = statistics.median(new[name] for _, new in rounds)
        print(f"{name:<26}{before:>10,.4g}{now:>10,.4g}{now / before:>8.2f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(*sys.argv[1:])))
    else:
        main()
