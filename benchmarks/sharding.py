"""`bertscale shard` beside Google's script and `datasets.map`, and two workers beside one. Length 128, ten passes.

    python -m venv peers && peers/bin/pip install bert-tensorflow tensorflow-cpu datasets 'tokenizers<1'
    python benchmarks/sharding.py CORPUS_FOLDER --peers peers/bin/python

The folder holds *.jsonl.gz with a `text` field. Our time is the whole command's, start-up included. The baselines get
an even sample, since Google's script needs 74 bytes of memory for each byte of text. Their imports are not counted, and
Google's script gets its sentences already split.
"""

import argparse
import gzip
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from bertscale.text.sentences import split_sentences
from bertscale.text.tokenizer import load_tokenizer

TOKENIZER = "google-bert/bert-base-uncased"
SAMPLE_BYTES = {"google": 2_000_000, "datasets": 10_000_000}


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float  # of the command and its workers
    peak_mb: float  # of the largest of those processes


def measure(*words: object) -> Cost:
    """Run a bertscale command."""
    start = time.perf_counter()
    before = os.times()
    peak = 0
    command = psutil.Popen([sys.executable, "-m", "bertscale", *map(str, words)], stdout=subprocess.DEVNULL)
    while command.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, *(process.memory_info().rss for process in [command, *command.children()]))
        time.sleep(0.05)
    if command.returncode:
        sys.exit(f"bertscale {words[0]} failed")
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(time.perf_counter() - start, cpu, peak / 1e6)


def texts_of(files: list[Path]) -> Iterator[str]:
    for file in files:
        with gzip.open(file) as lines:
            yield from (json.loads(line)["text"] for line in lines)


def run_baseline(python: str, name: str, texts: list[str], folder: Path) -> float:
    """Run a baseline on a sample, and return its MB of text per CPU second."""
    sample = texts[:: max(1, sum(map(len, texts)) // SAMPLE_BYTES[name])]
    if name == "google":
        content = "\n\n".join("\n".join(map(str.strip, split_sentences(text, "en"))) for text in sample)
    else:
        content = "\n".join(json.dumps({"text": text}) for text in sample)
    with tempfile.TemporaryDirectory(dir=folder) as work:
        Path(work, "input").write_text(content, encoding="utf-8")
        script = Path(__file__).with_name("sharding_peers.py")
        command = [python, script, name, f"{work}/input", folder / "tokenizer", f"{work}/output"]
        isolation = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | isolation)
    if done.returncode:
        sys.exit(done.stderr)
    return sum(len(text.encode()) for text in sample) / 1e6 / float(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--peers", help="a Python that has the baselines; without it, only bertscale runs")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2], help="the first meets the baselines")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    files = sorted(options.corpus.glob("*.jsonl.gz"))
    texts = list(texts_of(files))
    megabytes = sum(len(text.encode()) for text in texts) / 1e6
    results = defaultdict(list)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        load_tokenizer(TOKENIZER).save(folder / "tokenizer")
        job = [f"input={options.corpus}/*.jsonl.gz", f"output={folder}/shards", f"tokenizer={folder}/tokenizer"]
        for _ in range(options.repeats):
            for workers in options.workers:
                cost = measure("shard", *job, "max_length=128", "dupe_factor=10", f"workers={workers}")
                shutil.rmtree(folder / "shards")
                results[f"bertscale, workers={workers}: MB per CPU second"].append(megabytes / cost.cpu)
                results[f"bertscale, workers={workers}: seconds"].append(cost.wall)
            for baseline in SAMPLE_BYTES if options.peers else []:
                results[f"{baseline}: MB per CPU second"].append(run_baseline(options.peers, baseline, texts, folder))

    print(f"{megabytes:.0f} MB of text; the median of {options.repeats}, with the range")
    median = {name: statistics.median(values) for name, values in results.items()}
    for name, values in results.items():
        print(f"{name:<45} {median[name]:7.2f}  ({min(values):.2f} to {max(values):.2f})")
    first, *others = (f"bertscale, workers={workers}" for workers in options.workers)
    for other in others:
        speed_up = median[f"{first}: seconds"] / median[f"{other}: seconds"]
        print(f"{other + ', against the first':<45} {speed_up:7.2f} times")
    for baseline in SAMPLE_BYTES if options.peers else []:
        ratio = median[f"{first}: MB per CPU second"] / median[f"{baseline}: MB per CPU second"]
        print(f"{'bertscale against ' + baseline:<45} {ratio:7.2f} times")


if __name__ == "__main__":
    main()
