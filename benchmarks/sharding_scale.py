"""Peak memory and time of `bertscale shard` and `bertscale vocab` on a corpus, and on ten times as much distinct text.

    python benchmarks/sharding_scale.py FILE.jsonl.gz ...

Each copy has its paragraphs in another order and its digits changed, and ends with its own number, so that none is a
duplicate and each brings new words. With ten passes it needs free disk of about 120 times the files' text.
"""

import argparse
import json
import random
import shutil
import tempfile
from pathlib import Path

from sharding import TOKENIZER, measure, texts_of


def write_copies(files: list[Path], copies: int, path: Path) -> None:
    with path.open("w", encoding="utf-8") as out:
        for copy in range(copies):
            rng = random.Random(copy)
            digits = bytes.maketrans(b"0123456789", bytes(rng.sample(b"0123456789", 10)))
            for text in texts_of(files):
                paragraphs = text.encode().translate(digits).decode().split("\n")
                rng.shuffle(paragraphs)
                print(json.dumps({"text": "\n".join([*paragraphs, f"Copy {copy}."])}, ensure_ascii=False), file=out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--commands", nargs="+", choices=["shard", "vocab"], default=["shard", "vocab"])
    parser.add_argument("--passes", type=int, default=10)
    options = parser.parse_args()
    settings = {"shard": [f"tokenizer={TOKENIZER}", "workers=2", f"dupe_factor={options.passes}"], "vocab": []}
    costs = {}
    with tempfile.TemporaryDirectory() as name:
        corpus = Path(name, "corpus.jsonl")
        output = Path(name, "output")
        for copies in (1, 10):
            write_copies(options.files, copies, corpus)
            for command in options.commands:
                cost = measure(command, f"input={corpus}", f"output={output}", *settings[command])
                costs[command, copies] = cost
                shutil.rmtree(output)
                print(
                    f"{command}, {corpus.stat().st_size / 1e6:.0f} MB: {cost.wall:.0f} s, {cost.cpu:.0f} CPU s, "
                    f"{cost.peak_mb:.0f} MB in the largest process",
                    flush=True,
                )
    for command in options.commands:
        small = costs[command, 1]
        large = costs[command, 10]
        print(
            f"{command}, ten times the text: {large.peak_mb / small.peak_mb:.2f} times the memory, "
            f"{large.wall / small.wall:.1f} times the time, {large.cpu / small.cpu:.1f} times the CPU time"
        )


if __name__ == "__main__":
    main()
