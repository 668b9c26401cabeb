"""What a save and a resumption cost, beside release 1: `python benchmarks/checkpoints.py`.

Each version takes one step on four ranks and saves, and is then started again on that checkpoint. The pause is the
longest that a rank spends in the loop's call to save. The bytes read are what the system counts for all ranks from the
moment they have met until the loop begins, plus the pages that they have touched in mappings of the checkpoint's files.
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil

RELEASE_1 = "ba7bd01"
ROOT = Path(__file__).parents[1]
MAX_PAUSE = 0.2  # of release 1's
MAX_READ = 1.2  # of the checkpoint's size
VOCAB_SIZE = 30522


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="large")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--stage", type=int, default=3, help="the lowest at which four ranks of Large fit in 20 GB")
    parser.add_argument("--work", type=Path, help="a folder on the disk to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.work) as scratch:
        work = Path(scratch).resolve()
        settings = [f"data={_shards(work / 'shards')}", f"model={arguments.model}", f"zero.stage={arguments.stage}"]
        settings += ["train.steps=1", f"train.batch_size={arguments.ranks}", "train.micro_batch_size=1"]
        settings += ["train.precision=fp32", "train.eval_examples=0", "wandb.mode=disabled"]
        before = _measure("release 1", _unpack_release_1(work / "release-1"), settings, arguments.ranks, work)
        now = _measure("now", ROOT, settings, arguments.ranks, work)
    ratio = now["pause"] / before["pause"]
    print(f"The pause is {ratio:.3f} of release 1's (at most {MAX_PAUSE}).")
    print(f"The ranks read {now['read']:.2f} times the checkpoint (at most {MAX_READ}).")
    sys.exit(ratio > MAX_PAUSE or now["read"] > MAX_READ)


def _shards(folder: Path) -> str:
    import numpy as np

    from bertscale.pretrain.synthetic import synthetic_tokenizer, write_synthetic_shards

    return write_synthetic_shards(folder, synthetic_tokenizer(VOCAB_SIZE), np.full(64, 16))


def _unpack_release_1(folder: Path) -> Path:
    archive = subprocess.run(["git", "archive", RELEASE_1], cwd=ROOT, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="tar")
    return folder


def _measure(name: str, source: Path, settings: list[str], ranks: int, work: Path) -> dict[str, float]:
    with tempfile.TemporaryDirectory(dir=work) as scratch:
        run = Path(scratch, "run")
        saves = _launch(source, "save", [*settings, f"output={run}"], ranks)
        size = sum(path.stat().st_size for path in run.glob("checkpoints/step-1/*"))
        resumptions = _launch(source, "resume", [*settings, f"output={run}"], ranks)
    pause = max(rank["pause"] for rank in saves)
    read = sum(rank["read"] for rank in resumptions) / size
    memory = max(sum(rank["memory"] for rank in launch) for launch in (saves, resumptions))
    print(
        f"{name}: a save of {size / 1e9:.2f} GB pauses training for {pause:.2f} s; {ranks} ranks read {read:.2f} times "
        f"that to resume; their peaks of memory add up to {memory / 1e9:.1f} GB",
        flush=True,
    )
    return {"pause": pause, "read": read}


def _launch(source: Path, task: str, settings: list[str], ranks: int) -> list[dict[str, float]]:
    """Run this file as each rank, with the bertscale of `source`."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory() as results:
        command = [sys.executable, *launcher, __file__, "--rank", task, results, *settings]
        environment = os.environ | {"PYTHONPATH": str(source), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
        done = subprocess.run(command, cwd=source, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return [json.loads(path.read_text()) for path in Path(results).iterdir()]


def _be_a_rank(task: str, results: str, settings: list[str]) -> None:
    """Both versions have `Loop.train` and `Loop._save`, and meet by `init_process_group`."""
    import resource

    import safetensors
    import torch.distributed as dist

    import bertscale.api
    from bertscale.train.loop import Loop

    assert Path(bertscale.__file__).is_relative_to(os.environ["PYTHONPATH"]), "another bertscale was imported"
    process = psutil.Process()
    found: dict[str, float] = {}
    mappings = []

    def after(owner: Any, name: str, note: Callable[[Any, float], object]) -> None:
        function = getattr(owner, name)

        def noted(*arguments: Any, **keywords: Any) -> Any:
            started = time.perf_counter()
            result = function(*arguments, **keywords)
            note(result, time.perf_counter() - started)
            return result

        setattr(owner, name, noted)

    def report() -> None:
        found["memory"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        Path(results, os.environ["RANK"]).write_text(json.dumps(found))

    def count_and_leave(loop: Loop) -> None:
        mapped = sum(mapping.rss for mapping in process.memory_maps() if "/checkpoints/" in mapping.path)
        found["read"] = process.io_counters().read_chars - found.pop("read at first") + mapped
        report()
        dist.barrier()
        os._exit(0)

    if task == "save":
        after(Loop, "_save", lambda _, seconds: found.update(pause=seconds))
    else:
        after(dist, "init_process_group", lambda *_: found.update({"read at first": process.io_counters().read_chars}))
        after(safetensors, "safe_open", lambda file, _: mappings.append(file.get_slice(file.keys()[0])))
        Loop.train = count_and_leave  # type: ignore[method-assign, assignment]
    bertscale.api.train(*settings)
    report()


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        _be_a_rank(sys.argv[2], sys.argv[3], sys.argv[4:])
    else:
        main()
