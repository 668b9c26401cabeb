"""All that needs a GPU, in one go: the GPU tests, `bertscale check`, and steps of Base beside `transformers`.

    make gpu-check

It needs no network, corpus, Beam or W&B, and writes one file of results. Without a GPU it rehearses on a tiny model.
The examples are made up and have the full length, so `transformers` loses nothing to padding.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from runs import train

from bertscale.config.compose import as_typed
from bertscale.pretrain.synthetic import synthetic_tokenizer, write_synthetic_shards

ROOT = Path(__file__).resolve().parents[1]
ON_GPU = torch.cuda.is_available()
MODEL = ["model=base"] if ON_GPU else ["model=tiny", "model.num_hidden_layers=1"]
WARM_UP_STEPS = 10 if ON_GPU else 1
TIMED_STEPS = 30 if ON_GPU else 2
MEMORY = torch.cuda.get_device_properties(0).total_memory if ON_GPU else math.inf
TEST_SECONDS = 300


@dataclass(frozen=True)
class Case:
    examples: int
    length: int
    baselines: tuple[str, ...]  # variants of training_peer.py

    def __str__(self) -> str:
        return f"{self.examples} x {self.length}"

    def phase(self, work: Path, steps: int) -> dict[str, Any]:
        sizes = {"batch_size": self.examples, "micro_batch_size": self.examples}
        return sizes | {"data": work / str(self.length), "steps": steps, "lr": 1e-4, "warmup": 0}


PLAIN = ("autocast", "bf16")
CASES = [
    Case(256, 128, (*PLAIN, "bf16+compile+graphs", *(["bf16+compile"] if MEMORY > 100e9 else []))),
    Case(32, 128, (*PLAIN, "bf16+compile+graphs")),
    Case(64, 512, (*PLAIN, "bf16+compile+graphs")),
]
if not ON_GPU:
    CASES = [Case(4, 16, ("fp32", "fp32+compile")), Case(2, 32, ("fp32",))]


class Baseline:
    """A process of training_peer.py. It compiles beside the others, and is timed alone."""

    def __init__(self, variant: str, case: Case, work: Path) -> None:
        self.variant = variant
        self.case = case
        self._log = work / f"{variant} {case}.log"
        warm_up = WARM_UP_STEPS if "compile" in variant else 0  # an uncompiled one would only hold memory meanwhile
        phases = [case.phase(work, warm_up), case.phase(work, WARM_UP_STEPS + TIMED_STEPS)]
        self._command = [sys.executable, ROOT / "benchmarks/training_peer.py", variant, *settings_of(phases)]
        self._process: subprocess.Popen[str] | None = None

    def start(self) -> None:
        with self._log.open("w") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self._process = subprocess.Popen(self._command, text=True, **pipes)

    def wait_until_warm(self) -> None:
        self._process.stdout.readline()

    def time(self) -> dict[str, Any]:
        if self._process is None:
            self.start()
            self.wait_until_warm()
        printed, _ = self._process.communicate("\n")
        if self._process.returncode:
            return {"error": self._log.read_text()[-2000:]}
        return summarise([json.loads(line) for line in printed.splitlines()])


def settings_of(phases: list[dict[str, Any]]) -> list[str]:
    first, *later = phases
    step = {key: first[key] for key in ("steps", "batch_size", "micro_batch_size")}
    named = {f"p{number}": phase for number, phase in enumerate(later)}
    return as_typed(MODEL, {"data": first["data"], "train": step, "phases": named})


def summarise(rows: list[dict[str, float]]) -> dict[str, Any]:
    """Keep the median of the timed steps, and the range of their rates."""
    rows = rows[-TIMED_STEPS:]
    rates = [row["perf/tokens_per_second"] for row in rows]
    summary = {"tokens_per_second": statistics.median(rates), "range": [min(rates), max(rates)]}
    if "perf/mfu" in rows[0]:
        summary["utilization"] = statistics.median(row["perf/mfu"] for row in rows)
    return summary | {"memory_gb": rows[-1]["perf/memory_gb"]}


def run_tests(log: Path) -> dict[str, Any]:
    workers = min(8, max(2, os.cpu_count() // 2))
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", f"--numprocesses={workers}", "tests/gpu"]
    with log.open("w") as file:
        done = subprocess.run(["timeout", str(TEST_SECONDS), *command], cwd=ROOT, stdout=file, stderr=file)
    output = log.read_text()
    summary = output.strip().rpartition("\n")[2].strip("= ")
    if done.returncode == 124:
        summary = f"stopped after {TEST_SECONDS} s"
    passed = done.returncode == 0 and not (ON_GPU and "skipped" in summary)
    return {"passed": passed, "summary": summary} | ({} if passed else {"output": output})


def run_check() -> dict[str, Any]:
    """Run it on every GPU of this machine."""
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher.append(f"--nproc-per-node={max(1, torch.cuda.device_count())}")
    started = time.monotonic()
    command = [sys.executable, *launcher, "-m", "bertscale", "check", *MODEL, "format=json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if not done.stdout.startswith("{"):
        return {"passed": False, "output": done.stdout + done.stderr}
    return json.loads(done.stdout) | {"seconds": time.monotonic() - started, "log": done.stderr}


def time_bertscale(work: Path, is_compiled: bool) -> list[dict[str, Any]]:
    """Time `bertscale train` as it logs itself, with a phase for each case."""
    steps = WARM_UP_STEPS + TIMED_STEPS
    settings = [*settings_of([case.phase(work, steps) for case in CASES]), f"train.compile={is_compiled}"]
    try:
        rows = train(settings, threads=4)
    except SystemExit as failure:
        return [{"error": str(failure)}] * len(CASES)
    return [summarise(rows[number * steps : (number + 1) * steps]) for number in range(len(CASES))]


def measure(work: Path, results: dict[str, Any]) -> Iterator[None]:
    """Fill in `results`, and yield after each stage."""
    tokenizer = synthetic_tokenizer(30522)
    for length in {case.length for case in CASES}:
        write_synthetic_shards(work / str(length), tokenizer, np.full(2**19 // length, length))
    baselines = [Baseline(variant, case, work) for case in CASES for variant in case.baselines]
    early = baselines if MEMORY > 75e9 else []  # a smaller GPU cannot hold them all while they compile
    for baseline in early:
        baseline.start()
    results["tests"] = run_tests(work / "tests.log")
    yield
    for baseline in early:
        baseline.wait_until_warm()

    steps = results["steps"] = {str(case): {} for case in CASES}
    for baseline in sorted(baselines, key=lambda baseline: "graphs" not in baseline.variant):  # those hold memory
        steps[str(baseline.case)][f"transformers {baseline.variant}"] = baseline.time()
    yield
    results["check"] = run_check()
    yield
    for name, is_compiled in (("bertscale", ON_GPU), ("bertscale uncompiled", False)):
        for case, summary in zip(CASES, time_bertscale(work, is_compiled), strict=True):
            steps[str(case)][name] = summary
        yield


def report(results: dict[str, Any]) -> bool:
    """Print the results, and return whether everything ran and passed."""
    print(f"tests: {results['tests']['summary']}")
    print(f"check: {'passed' if results['check']['passed'] else 'FAILED'}")
    passed = results["tests"]["passed"] and results["check"]["passed"]
    for case, timed in results["steps"].items():
        print(f"\n{case}")
        for name, summary in timed.items():
            if "error" in summary:
                print(f"  {name:<34} FAILED")
                passed = False
                continue
            share = f", {summary['utilization']:.1%} of the peak rate" if "utilization" in summary else ""
            print(f"  {name:<34}{summary['tokens_per_second']:>10,.0f} tokens/s{share}")
        theirs = [summary.get("tokens_per_second", 0) for name, summary in timed.items() if "transformers" in name]
        if any(theirs) and "error" not in timed["bertscale"]:
            print(f"  {timed['bertscale']['tokens_per_second'] / max(theirs):.2f} times the fastest transformers")
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path, help="the JSON file to write")
    path = parser.parse_args().results
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "4")  # many processes compile at once
    results: dict[str, Any] = {"device": torch.cuda.get_device_name() if ON_GPU else "a rehearsal, with no GPU"}
    print(results["device"], flush=True)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as work:
        for _ in measure(Path(work), results):  # a run that is cut short still leaves what it had
            results["seconds"] = time.monotonic() - started
            print(f"{results['seconds']:.0f} s", flush=True)
            path.write_text(json.dumps(results, indent=1) + "\n")
    passed = report(results)
    print(f"\n{path} has the details. It took {results['seconds']:.0f} s.")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
