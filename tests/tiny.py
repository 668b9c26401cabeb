"""Made-up shards and a model small enough that a test's time goes into starting it."""

import json
import shutil

import numpy as np
import safetensors.torch

from bertscale.data.examples import Examples
from bertscale.data.shards import write_shards
from bertscale.text.tokenizer import wordpiece

TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{i}" for i in range(56))]
TOKENIZER = wordpiece(TOKENS, {})
# Odd sizes, so that no parameter divides evenly among two or three ranks by luck.
SHAPE = {"num_hidden_layers": 2, "hidden_size": 22, "num_attention_heads": 2, "intermediate_size": 35}
SETTINGS = [
    *(f"model.{key}={value}" for key, value in SHAPE.items()),
    *["model.max_position_embeddings=33", "train.precision=fp32", "train.batch_size=7", "train.log_every=1"],
    *["train.warmup=0.25", "optimizer.lr=0.01", "wandb.mode=disabled"],
]


def with_one_length(*words):
    """Leave out the usual `train.steps` where a test gives a budget in its place."""
    has_budget = any(word.startswith(("train.tokens=", "train.hours=")) for word in words)
    return [word for word in words if not (has_budget and word.startswith("train.steps="))]


def make_examples(lengths, targets=None, seed=0, tokenizer=TOKENIZER):
    """Runs of consecutive ids, so that there is something to learn. `targets` is each example's count of masks."""
    rng = np.random.default_rng(seed)
    ordinary = tokenizer.ordinary_ids
    ids, first, positions, labels = [], [], [], []
    for index, length in enumerate(lengths):
        row = ordinary[(rng.integers(len(ordinary)) + np.arange(length)) % len(ordinary)].astype(np.int64)
        first.append(int(rng.integers(3, length - 1)))
        row[[0, first[-1] - 1, -1]] = tokenizer.cls_id, tokenizer.sep_id, tokenizer.sep_id
        free = np.setdiff1d(np.arange(length), [0, first[-1] - 1, length - 1])
        count = targets[index] if targets else max(1, round(0.15 * length))
        positions.append(np.sort(rng.choice(free, count, replace=False)))
        labels.append(row[positions[-1]])
        row[positions[-1]] = tokenizer.mask_id
        ids.append(row)
    return Examples(
        input_ids=np.concatenate(ids),
        offsets=np.cumsum([0, *lengths]),
        first_length=np.array(first),
        masked_positions=np.concatenate(positions),
        masked_labels=np.concatenate(labels),
        masked_offsets=np.cumsum([0, *map(len, positions)]),
        next_sentence_label=rng.integers(2, size=len(lengths)),
    )


def make_shards(folder, train=(5, 8, 13), validation=(9,), max_length=24, seed=0, tokenizer=TOKENIZER):
    """A folder of shards with these numbers of rows, of mixed lengths."""
    rng = np.random.default_rng(seed)

    def shards(sizes):
        lengths = [rng.integers(5, max_length + 1, size) for size in sizes]
        return [make_examples(part, seed=rng.integers(2**32), tokenizer=tokenizer) for part in lengths]

    write_shards(folder, tokenizer, max_length, shards(train), shards(validation))
    return folder


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def column(run, key):
    return [row[key] for row in read_metrics(run) if key in row]


def read_weights(folder):
    return safetensors.torch.load_file(folder / "model.safetensors")


def last_step(run):
    """Of a run that is still being written."""
    path = run / "metrics.jsonl"
    return path.read_text().count("\n") if path.exists() else 0


def rewind(run, step, output):
    """A copy of a finished run, as a kill some steps after the checkpoint of `step` would have left it."""
    later = [path.name for path in run.glob("checkpoints/step-*") if int(path.name.removeprefix("step-")) > step]
    return shutil.copytree(run, output, ignore=shutil.ignore_patterns("model", "report.html", *later))


def assert_identical(run, unbroken):
    """The final weights and moments bit for bit, and one equal row of metrics for each step."""
    last = f"checkpoints/step-{read_metrics(unbroken)[-1]['step']}"
    for name in ("model/model.safetensors", f"{last}/optimizer.safetensors"):
        assert (run / name).read_bytes() == (unbroken / name).read_bytes(), name

    def results(folder):
        keys = ("step", "train/", "eval/")
        rows = [{key: value for key, value in row.items() if key.startswith(keys)} for row in read_metrics(folder)]
        return json.dumps(rows, indent=0).splitlines()

    assert results(run) == results(unbroken)
