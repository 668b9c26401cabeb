"""The record of how files/ was made, by commit 6b00605. It is never run again: see ../README.md."""

import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from tests.stored.release_1 import cases as release_1
from tests.stored.release_1 import make as texts
from tests.stored.release_1.cases import read_curve, write_rows
from tests.stored.release_1.make import keep_only, run
from tests.stored.release_2 import cases


def write_texts():
    texts.rng.seed(2)
    write_rows(Path("more.jsonl"), [{"text": texts.document()} for _ in range(20)])
    sentences = [texts.sentence(texts.rng.choice(texts.ANIMALS + texts.PEOPLE)) for _ in range(30)]
    rows = [{"text": text, "labels": [word for word in ("red", "boat", "sees") if word in text]} for text in sentences]
    write_rows(Path("labels.jsonl"), rows)
    Path("suite.yaml").write_text(cases.SUITE)


def cut_as_if_killed(folder, *kept):
    keep_only(folder, "step-4", *kept)
    for path in folder.glob("*.jsonl"):
        lines = path.read_text().splitlines(keepends=True)
        path.write_text("".join(line for line in lines if json.loads(line)["step"] <= 4))


def command(line):
    return subprocess.run([sys.executable, "-m", "bertscale", *line.split()], stdout=subprocess.PIPE, check=True).stdout


def make_files():
    write_texts()
    for line in cases.SHARDS:
        run(line)
    curves = {}
    for name, line in cases.KILLED_RUNS.items():
        run(f"{line} output={name}")
        curves[name] = read_curve(Path(name))
        cut_as_if_killed(Path(name), *(["step-3"] if name == "multilabel" else []))  # its best epoch so far
    run(cases.MIRRORED_RUN)
    curves["mirror"] = read_curve(Path("lost"))
    shutil.rmtree("lost")
    cut_as_if_killed(Path("mirror"), "mirror.json")
    answers = {"curves": curves, "sweep": command(cases.SWEEP).decode()}
    answers["comparison"] = json.loads(command(cases.COMPARISON))
    Path("answers.json").write_text(json.dumps(answers) + "\n")


def tidy():
    for path in [*Path().rglob("*.lock"), *Path().rglob("*.html")]:
        path.unlink()
    for name in "events.jsonl", "job.json", "mirror.json", "review.json", "answers.json", "comparison.json":
        for path in Path().rglob(name):
            path.write_text(
                path.read_text().replace(str(Path.cwd()), cases.ELSEWHERE).replace(sys.executable, "python")
            )


if __name__ == "__main__":
    assert not cases.STORED.exists(), "What release 2 stored is never remade."
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        shutil.copytree(release_1.STORED, ".", dirs_exist_ok=True)
        make_files()
        tidy()
        earlier = {path.name for path in release_1.STORED.iterdir()} - {"answers.json"}
        shutil.copytree(".", cases.STORED, ignore=lambda parent, names: earlier if parent == "." else ())
