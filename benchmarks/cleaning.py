"""`bertscale shard` with near-duplicates and both Gopher filters: beside datatrove, and on ten times the corpus.

    python -m venv peers && peers/bin/pip install datatrove==0.10.1 'xxhash<4' spacy regex tokenizers
    python benchmarks/cleaning.py speed FILE.jsonl.gz ... --peers peers/bin/python
    python benchmarks/cleaning.py scale FILE.jsonl.gz ...
    python benchmarks/cleaning.py copies

Our time is the whole command's, with one pass at length 128: start-up, reading, filters, signatures, comparing them,
tokenizing, pairing and masking. datatrove only filters an even sample and writes its signatures, and its start-up is
not counted. `scale` shards one variation of the corpus and then ten; each lacks another tenth of the words, so that
they are not near-duplicates. `copies` shards 100,000 and then a million near-copies of one page.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from sharding import TOKENIZER, Cost, measure, texts_of

from bertscale.data.manifest import read_manifest
from bertscale.text.tokenizer import load_tokenizer

SETTINGS = ["max_length=128", "dupe_factor=1", "near_duplicates=0.8", "filters=[quality,repetition]"]
SAMPLE_BYTES = 3_000_000
PAGE = (
    "We use cookies to remember your settings and to count visits to this site. Some of them are set by other "
    "companies, which may combine what they learn here with data that they have gathered elsewhere. You can refuse "
    "those at any time from the link at the foot of each page. Doing so will not change which articles you can read."
)


def shard(files: Iterable[Path], folder: Path, *settings: str) -> tuple[Cost, dict[str, int]]:
    """Return what the command cost, and how many documents it dropped for each reason."""
    output = folder / "shards"
    inputs = f"input=[{','.join(map(str, files))}]"
    cost = measure("shard", inputs, f"output={output}", f"tokenizer={folder}/tokenizer", *SETTINGS, *settings)
    dropped = read_manifest(str(output)).counts["dropped"]
    shutil.rmtree(output)
    return cost, dropped


def megabytes_of(texts: Iterable[str]) -> float:
    return sum(len(text.encode()) for text in texts) / 1e6


def run_datatrove(python: str, sample: list[str], folder: Path) -> float:
    """Return its CPU seconds."""
    path = folder / "sample.json"
    path.write_text(json.dumps(sample), encoding="utf-8")
    done = subprocess.run([python, Path(__file__).with_name("cleaning_peer.py"), path], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return float(done.stdout)


def speed(files: list[Path], peer: str, repeats: int, folder: Path) -> None:
    texts = list(texts_of(files))
    megabytes = megabytes_of(texts)
    sample = texts[:: max(1, int(megabytes * 1e6 / SAMPLE_BYTES))]
    ours = []
    theirs = []
    for _ in range(repeats):
        cost, dropped = shard(files, folder, "workers=1")
        ours.append(megabytes / cost.cpu)
        theirs.append(megabytes_of(sample) / run_datatrove(peer, sample, folder))
    print(f"{megabytes:.0f} MB of text in {len(texts):,} documents, of which were dropped: {dropped}")
    print(f"MB per CPU second; the median of {repeats}, with the range")
    for name, values in {"bertscale": ours, "datatrove": theirs}.items():
        print(f"{name:<10} {statistics.median(values):7.3f}  ({min(values):.3f} to {max(values):.3f})")
    print(f"bertscale against datatrove: {statistics.median(ours) / statistics.median(theirs):.1f} times")


def variations(files: list[Path], count: int) -> Iterator[str]:
    for variation in range(count):
        for text in texts_of(files):
            words = text.split(" ")
            del words[variation::10]
            yield " ".join(words)


def near_copies(count: int) -> Iterator[str]:
    return (f"{PAGE} Visitor {number}." for number in range(count))


def compare_sizes(small: Iterable[str], large: Iterable[str], folder: Path, *settings: str) -> None:
    corpus = folder / "corpus.jsonl"
    costs = []
    for texts in (small, large):
        with corpus.open("w", encoding="utf-8") as out:
            out.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
        cost, dropped = shard([corpus], folder, "workers=2", *settings)
        costs.append(cost)
        print(
            f"{corpus.stat().st_size / 1e6:.0f} MB: {cost.wall:.0f} s, {cost.cpu:.0f} CPU s, "
            f"{cost.peak_mb:.0f} MB in the largest process; dropped: {dropped}",
            flush=True,
        )
    first, second = costs
    print(
        f"ten times the text: {second.peak_mb / first.peak_mb:.2f} times the memory, "
        f"{second.wall / first.wall:.1f} times the time, {second.cpu / first.cpu:.1f} times the CPU time"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    speed_parser = commands.add_parser("speed")
    speed_parser.add_argument("files", type=Path, nargs="+")
    speed_parser.add_argument("--peers", required=True, help="a Python that has datatrove")
    speed_parser.add_argument("--repeats", type=int, default=3)
    commands.add_parser("scale").add_argument("files", type=Path, nargs="+")
    commands.add_parser("copies")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        load_tokenizer(TOKENIZER).save(folder / "tokenizer")
        if options.command == "speed":
            speed(options.files, options.peers, options.repeats, folder)
        elif options.command == "scale":
            compare_sizes(variations(options.files, 1), variations(options.files, 10), folder)
        else:
            compare_sizes(near_copies(100_000), near_copies(1_000_000), folder, "pair_task=none", "holdout=0")


if __name__ == "__main__":
    main()
