"""The record of how files/ was made, by commit ba7bd01. It is never run again: see README.md."""

import json
import random
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path

from bertscale import api
from tests.stored.release_1 import cases
from tests.stored.release_1.cases import checksums, read_curve, read_rows, write_rows

ANIMALS = ["otter", "heron", "badger"]
PEOPLE = ["baker", "sailor", "painter"]
NAMES = ["Zoë", "Anton"]
VERBS = ["sees", "paints", "follows", "carries"]
COLOURS = ["red", "green", "old"]
THINGS = ["boat", "gate", "café", "lantern"]
rng = random.Random(0)


def run(line, *more):
    command, *settings = line.split()
    return getattr(api, command)(*settings, *more)


def sentence(subject):
    return f"The {subject} {rng.choice(VERBS)} the {rng.choice(COLOURS)} {rng.choice(THINGS)}."


def document():
    sentences = [sentence(rng.choice(ANIMALS + PEOPLE)) for _ in range(rng.randint(2, 7))]
    return " ".join([*sentences, f"{rng.choice(NAMES)} {rng.choice(VERBS)} it, too."])


def record(task, number):
    subject = rng.choice([ANIMALS, PEOPLE][number % 2])
    text = sentence(subject)
    if task == "classify":
        return {"text": text, "label": ["animal", "person"][number % 2]}
    if task == "regress":
        return {"text": text, "pair": sentence(rng.choice(ANIMALS)), "label": 1 - number % 2 * 0.75}
    if task == "ner":
        tokens = [rng.choice(NAMES), rng.choice(VERBS), "the", subject, "."]
        return {"tokens": tokens, "ner_tags": ["B-NAME", "O", "O", ["B-ANIMAL", "O"][number % 2], "O"]}
    if number % 4 == 3:
        return {"question": "Is it green?", "context": text, "answers": {"text": [], "answer_start": []}}
    return {"question": "Who sees?", "context": text, "answers": {"text": [subject], "answer_start": [4]}}


def write_texts():
    documents = [document() for _ in range(40)]
    write_rows(Path("corpus.jsonl"), [{"text": text} for text in [*documents, documents[0]]])
    Path("words.txt").write_text("lighthouse\nferryman\n")
    for task in cases.TASKS:
        for split, size in ("train", 24), ("dev", 4):
            rows = [{"id": f"{split}-{number}"} | record(task, number) for number in range(size)]
            write_rows(Path("tasks", task, f"{split}.jsonl"), rows)


def keep_only(run_folder, *names):
    for path in [*run_folder.glob("*"), *run_folder.glob("checkpoints/*")]:
        if path.name not in ("config.yaml", "metrics.jsonl", "events.jsonl", "checkpoints", *names):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def cut_as_if_killed(run_folder):
    keep_only(run_folder, "step-4")
    for name in "metrics.jsonl", "events.jsonl":
        lines = (run_folder / name).read_text().splitlines(keepends=True)
        (run_folder / name).write_text("".join(line for line in lines if json.loads(line)["step"] <= 6))


def make_files():
    answers = {"resumed": {}}
    write_texts()
    run("vocab input=corpus.jsonl output=tokenizer size=110")
    answers["shard_text"] = run(cases.STORED_SHARDS).replace(str(Path.cwd()), cases.ELSEWHERE)
    answers["evaluation"] = run(cases.BERT_RUN).evaluation
    keep_only(Path("runs/bert"), "step-40", "model")
    for name, line in cases.KILLED_RUNS.items():
        run(line)
        answers["resumed"][name] = read_curve(Path("runs", name))
        cut_as_if_killed(Path("runs", name))
    for task in cases.TASKS:
        settings = f"{cases.EXACT} max_length=40 optimizer.lr=0.01 train.epochs=40"
        run(f"finetune init={cases.BERT} task={task} data=tasks/{task} output=scratch {settings}")
        shutil.copytree("scratch/model", f"models/{task}")
        shutil.rmtree("scratch")
    for path in Path("shards/job.json"), Path("runs/bert/events.jsonl"):
        path.write_text(path.read_text().replace(str(Path.cwd()), cases.ELSEWHERE))
    return answers


def curve(line):
    run(line)
    rows = read_curve(Path("run"))
    shutil.rmtree("run")
    return rows


def ask_questions():
    answers = {"shards": {}, "vocab": {}, "predicted_files": {}, "scores": {}, "torch_draws": cases.torch_draws()}
    cases.write_large_corpus(Path())
    run(cases.LONG_SHARDS)
    for group, curves in ("curves", cases.CURVES), ("curves_from_random_weights", cases.CURVES_FROM_RANDOM_WEIGHTS):
        answers[group] = {name: curve(line) for name, line in curves.items()}
    for name, settings in cases.SHARD_SETTINGS.items():
        run(f"{cases.SHARD} output=shards-{name} {settings}")
        answers["shards"][name] = checksums(Path(f"shards-{name}"), "*.arrow")
    for name, settings in cases.VOCAB_SETTINGS.items():
        text = run(f"vocab output=vocab {settings}")
        answers["vocab"][name] = {"text": text, "tokens": " ".join(Path("vocab/vocab.txt").read_text().split())}
        shutil.rmtree("vocab")
    for task in cases.TASKS:
        run(f"predict init=models/{task} input=tasks/{task}/dev.jsonl output={task}.jsonl")
        answers["predicted_files"][task] = read_rows(Path(f"{task}.jsonl"))
        settings = f"{cases.EXACT} max_length=40 train.epochs=0"
        answers["scores"][task] = run(
            f"finetune init=models/{task} task={task} data=tasks/{task} output={task} {settings}"
        )
    answers["predictions"] = {name: api.predict(*settings) for name, settings in cases.PREDICTIONS.items()}
    answers["evaluate"] = run(f"evaluate init={cases.BERT} data=shards train.precision=fp32")
    answers["inspect_json"] = run("inspect data=shards format=json")
    answers["inspect_text"] = run("inspect data=shards")
    answers["extended"] = run(cases.BERT_RUN, "train.steps=44").evaluation
    return answers


if __name__ == "__main__":
    assert not cases.STORED.exists(), "What release 1 stored is never remade."
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        answers = make_files()
        shutil.copytree(".", cases.STORED)
        answers |= ask_questions()
    text = json.dumps(answers, indent=1, ensure_ascii=False) + "\n"
    (cases.STORED / "answers.json").write_text(text, encoding="utf-8")
