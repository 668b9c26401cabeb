"""Measure the trainer's peak memory by ZeRO stage and ranks, beside `bertscale plan`, and by the size of the data.

    python benchmarks/memory.py CORPUS WORK_FOLDER [--cases medium:0:2 base:2:1 shards ...]

A case is MODEL:STAGE:RANKS. On a CPU, memory is a rank's peak resident size; on a GPU, torch's peak allocation.
"""

import argparse
import dataclasses
import shutil
import tempfile
import time
from pathlib import Path

from runs import shards, train

import bertscale.api
from bertscale.data.manifest import read_manifest, write_manifest

CASES = ["base:1:1", *(f"base:{stage}:2" for stage in range(4)), "base:3:4", "medium:1:2", "medium:3:2", "shards"]
MICRO_BATCH = 4


def zero_arithmetic(parameters: int, stage: int, ranks: int) -> float:
    """Return the bytes of weights, gradients and Adam's state per rank. The ZeRO paper counts 16 per parameter."""
    partitioned = [0, 8, 12, 16][stage]  # in fp32
    return parameters * (16 - partitioned + partitioned / ranks)


def by_stage(data: Path, model: str, stage: int, ranks: int) -> None:
    settings = [f"data={data}", f"model={model}", f"zero.stage={stage}", "train.steps=3", "train.precision=fp32"]
    settings += [f"train.batch_size={MICRO_BATCH * ranks}"]
    plan = bertscale.api.plan(*settings, num_gpus=ranks)
    planned = plan.phases[0].stages[stage].memory / 1e9
    measured = train(settings, ranks)[-1]["perf/memory_gb"]
    states = zero_arithmetic(plan.parameters, stage, ranks) / 1e9
    print(
        f"{model:<7} stage {stage}, {ranks} rank(s): {measured:.2f} GB; plan {planned:.2f} GB "
        f"({planned / measured - 1:+.0%}); ZeRO's arithmetic for the states alone {states:.2f} GB",
        flush=True,
    )


def by_data_size(data: Path) -> None:
    manifest = read_manifest(str(data))
    for copies in (1, 10, 100):
        with tempfile.TemporaryDirectory(dir=data.parent) as folder:
            shutil.copytree(data / "tokenizer", Path(folder, "tokenizer"))
            files = []
            for copy in range(copies):
                Path(folder, str(copy)).symlink_to(data.resolve())
                files += [dataclasses.replace(file, path=f"{copy}/{file.path}") for file in manifest.train]
            write_manifest(folder, dataclasses.replace(manifest, train=files, validation=[]))
            started = time.perf_counter()
            rows = train([f"data={folder}", "model=tiny", "train.batch_size=8", "train.steps=30"])
            overhead = time.perf_counter() - started - sum(row["perf/step_seconds"] for row in rows[1:])
        print(f"{len(files):,} shards: {overhead:.1f} s to start and to save, {rows[-1]['perf/memory_gb']:.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("work", type=Path, help="keeps the shards between runs")
    parser.add_argument("--cases", nargs="+", default=CASES)
    options = parser.parse_args()
    data = shards(options.corpus, options.work, 128)
    for case in options.cases:
        if case == "shards":
            by_data_size(data)
        else:
            model, stage, ranks = case.split(":")
            by_stage(data, model, int(stage), int(ranks))


if __name__ == "__main__":
    main()
