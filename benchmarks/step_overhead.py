"""What a step of Base costs the host, beside release 1: kernel launches, waits for the device, and time.

    python benchmarks/step_overhead.py

It needs a git checkout and no GPU. Both sides run `bertscale train` in bf16 at the default stage, uncompiled, through
the branches that a GPU takes. The model has Base's twelve layers and a width of 8, so there is next to no arithmetic.
Launches are counted from the operators that are called; a GPU's libraries add some kernels of their own to both sides.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
RELEASE_1 = "ba7bd01"
ROUNDS = 3
TIMED_STEPS = 150


def measure(source: str) -> dict[str, float]:
    """Measure the bertscale that lies in the folder `source`."""
    sys.path[:0] = [source, str(ROOT)]
    import torch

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

    settings = [*THIN_BASE, f"data={ROOT / 'tests/train/version_1/shards'}", "train.batch_size=1"]
    adamw = counts_per_step(*settings)
    muon = counts_per_step(*settings, "optimizer=muon")
    with tempfile.TemporaryDirectory() as run:
        api.train(*settings, f"train.steps={TIMED_STEPS}", "train.log_every=1", output=run)
        rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
        seconds = statistics.median(row["perf/step_seconds"] for row in rows)
    return {
        "kernel launches": adamw["launches"],
        "waits for the device": adamw["waits"],
        "host time, ms": 1000 * seconds,
        "launches that Muon adds": muon["launches"] - adamw["launches"],
    }


def measure_apart(source: Path) -> dict[str, float]:
    done = subprocess.run([sys.executable, __file__, source], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.run(["git", "archive", RELEASE_1], cwd=ROOT, check=True, capture_output=True)
        subprocess.run(["tar", "-x", "-C", old], input=archive.stdout, check=True)
        rounds = [(measure_apart(Path(old)), measure_apart(ROOT)) for _ in range(ROUNDS)]
    print(f"{'a step of Base':<26}{'release 1':>10}{'now':>10}{'ratio':>8}")
    for name in rounds[0][0]:
        before = statistics.median(old[name] for old, _ in rounds)
        now = statistics.median(new[name] for _, new in rounds)
        print(f"{name:<26}{before:>10,.4g}{now:>10,.4g}{now / before:>8.2f}")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1])))
    else:
        main()
