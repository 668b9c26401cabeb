"""The calls that release 1 answered. make.py stored its answers, and the tests make the same calls again.

Paths are relative to a copy of files/.
"""

import hashlib
import json
from pathlib import Path

STORED = Path(__file__).parent / "files"
ELSEWHERE = "/release-1"  # stands for the folder in which release 1 ran, where it wrote an absolute path

SMALL = "model.num_hidden_layers=2 model.hidden_size=8 model.num_attention_heads=2 model.intermediate_size=12"
EXACT = "train.precision=fp32 train.batch_size=8 train.micro_batch_size=8 train.log_every=1 wandb.mode=disabled"
SHARD = "shard input=corpus.jsonl tokenizer=tokenizer"
STORED_SHARDS = f"{SHARD} output=shards max_length=24 dupe_factor=1 holdout=0.1"
LONG_SHARDS = f"{SHARD} output=long max_length=48 dupe_factor=1 holdout=0.1"

BERT_RUN = (
    f"train data=shards output=runs/bert {SMALL} {EXACT} model.max_position_embeddings=48 model.scaled_init=true "
    "optimizer=lamb optimizer.lr=0.03 train.steps=40 train.log_every=10 train.eval_every=20 checkpoint.keep=1"
)
# These two are stored as a kill would have left them, two steps after the checkpoint of step 4.
KILLED_RUNS = {
    "modernbert": (
        f"train recipe=fast data=shards output=runs/modernbert {SMALL} {EXACT} model.local_attention=8 "
        "optimizer.lr=0.02 train.steps=10 train.eval_every=3 checkpoint.every=4 checkpoint.keep=9"
    ),
    "classify": (
        f"finetune init=runs/bert/model task=classify data=tasks/classify output=runs/classify {EXACT} "
        "max_length=32 optimizer.lr=0.02 train.epochs=3 checkpoint.every=4 checkpoint.keep=9"
    ),
}
BERT = "runs/bert/model"
MODERNBERT = "runs/modernbert/checkpoints/step-4"

_TRAIN = f"train data=shards output=run {EXACT} train.steps=8 optimizer.lr=0.01"
_FROM_BERT = f"{_TRAIN} init={BERT} train.warmup=0.25"
_LONG = "phases.long.data=long phases.long.steps=4 phases.long.lr=0.005 phases.long.batch_size=6"
_FINETUNE = f"finetune output=run {EXACT} max_length=40 train.epochs=2 optimizer.lr=0.003 model.dropout=0.1"
CURVES = {
    "paper": f"{_FROM_BERT} recipe=paper model.dropout=0",
    "paper_with_dropout": f"{_FROM_BERT} recipe=paper model.dropout=0.1",
    "two_phase": f"{_FROM_BERT} recipe=two_phase {_LONG} model.dropout=0",
    "large_batch": f"{_FROM_BERT} recipe=large_batch {_LONG} model.dropout=0 train.micro_batch_size=3",
    "fast": f"{_TRAIN} init={MODERNBERT} recipe=fast model.dropout=0",
    "fast_with_dropout": f"{_TRAIN} init={MODERNBERT} recipe=fast model.dropout=0.1",
    "word_masks": f"{_FROM_BERT} model.dropout=0 objective.masks=word train.schedule=cosine zero=stage0",
    "span_masks": f"{_FROM_BERT} model.dropout=0 objective.masks=span objective.mask_rate=0.3 zero=stage3",
    **{task: f"{_FINETUNE} init=models/{task} task={task} data=tasks/{task}" for task in ("ner", "squad2")},
}
CURVES_FROM_RANDOM_WEIGHTS = {
    "paper": f"{_TRAIN} recipe=paper {SMALL}",
    "frequency_bias": f"{_TRAIN} recipe=paper {SMALL} model.frequency_bias=true",
    "fast": f"{_TRAIN} recipe=fast {SMALL}",
    "new_head": f"{_FINETUNE} init={MODERNBERT} task=classify data=tasks/classify",
}

SHARD_SETTINGS = {
    "defaults": "",
    "sop": "pair_task=sop max_length=32 dupe_factor=2 short_rate=0.5 seed=7",
    "no_pairs": "pair_task=none max_length=16 dupe_factor=2 holdout=0",
    "whole_word": "whole_word=true mask_rate=0.3 max_length=48 dupe_factor=1 dedupe=false language=de",
    "several_buckets": "input=large.jsonl shard_tokens=8000 max_length=32 dupe_factor=2 holdout=0.2",
}
VOCAB_SETTINGS = {
    "defaults": "input=corpus.jsonl",
    "small": "input=corpus.jsonl size=110",
    "cased": "input=corpus.jsonl size=140 lowercase=false strip_accents=true min_frequency=30",
    "sampled": "input=corpus.jsonl size=110 sample_mb=0.002",
    "added": "base=tokenizer add=words.txt",
}

TASKS = ("classify", "regress", "ner", "squad2")
PREDICTIONS = {
    "bert": [f"init={BERT}", "text=The [MASK] sees the red [MASK]."],
    "modernbert": [f"init={MODERNBERT}", "text=The [MASK] sees the red boat.", "top_k=2"],
    "classify": ["init=models/classify", "text=The otter sees the red boat."],
    "regress": ["init=models/regress", "text=The otter sees the red boat.", "pair=The baker paints the red gate."],
    "ner": ["init=models/ner", "text=Zoë follows the heron."],
    "squad2": ["init=models/squad2", "text=Who sees?", "pair=The otter sees the red boat."],
}


def read_rows(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def write_rows(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")


def write_large_corpus(folder):
    """Enough documents for several buckets: pairs of the stored ones."""
    texts = [row["text"] for row in read_rows(folder / "corpus.jsonl")]
    write_rows(folder / "large.jsonl", [{"text": f"{first}\n{second}"} for first in texts for second in texts[:10]])


def read_curve(run):
    """The rows of metrics.jsonl, less what depends on the machine's speed and what one near tie would change."""
    rows = read_rows(run / "metrics.jsonl")
    return [{key: row[key] for key in row if not key.startswith("perf/") and "accuracy" not in key} for row in rows]


def checksums(folder, pattern="*"):
    files = sorted(path for path in folder.rglob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def torch_draws():
    """A sample of the random weights that this build of torch gives."""
    import torch

    torch.manual_seed(0)
    torch.nn.Linear(8, 8)
    torch.nn.Embedding(8, 8)
    return torch.nn.init.trunc_normal_(torch.empty(500), a=-2, b=2)[::100].tolist()
