"""The calls with which release 2 wrote files/. They work in a copy of release 1's files, with these laid over it."""

from pathlib import Path

from tests.stored.release_1.cases import BERT, EXACT, MODERNBERT, SMALL

STORED = Path(__file__).parent / "files"
ELSEWHERE = "/release-2"  # stands for the folder in which release 2 ran, where it wrote an absolute path

_SHARD = "shard input=more.jsonl tokenizer=tokenizer max_length=24 dupe_factor=1 holdout=0.1"
SHARDS = [f"{_SHARD} output=more", f"{_SHARD} output=more-sop pair_task=sop"]

_SAVES = "checkpoint.every=4 checkpoint.keep=9"
_NEW = f"train {SMALL} model.num_hidden_layers=1 model.max_position_embeddings=24 model.dropout=0 {EXACT} {_SAVES}"
_NEW += " optimizer.lr=0.01"


def _phase(name, data):
    values = f"data={data} steps=3 batch_size=8 micro_batch_size=8 lr=0.005 warmup=0".split()
    return " ".join(f"phases.{name}.{value}" for value in values)


# Each is stored as a kill would have left it just after the checkpoint of step 4.
KILLED_RUNS = {
    "mixture": f"{_NEW} mixture.a.data=shards mixture.a.weight=3 mixture.b.data=more mixture.b.weight=1 train.steps=8",
    "phases": (
        f"{_NEW} data=shards train.steps=3 {_phase('again', 'shards')} {_phase('third', 'shards')} "
        + _phase("sop", "more-sop")
    ),
    "distilled": f"{_NEW} data=shards teacher={BERT} train.steps=8",
    "continued": f"train recipe=fast init={MODERNBERT} data=shards {EXACT} {_SAVES} train.steps=8",
    "multilabel": (
        f"finetune init={MODERNBERT} task=multilabel train_file=labels.jsonl holdout=0.2 {EXACT} {_SAVES} "
        "optimizer.lr=0.01 train.epochs=2 checkpoint.keep_best=true"
    ),
}
MIRRORED_RUN = f"{_NEW} data=shards train.steps=8 output=lost checkpoint.mirror=mirror"  # only its mirror is stored

_TUNING = f"{EXACT} max_length=32 train.epochs=1 model.dropout=0"
SWEEP = f"finetune --multirun init={BERT} data=tasks/classify output=sweep {_TUNING} optimizer.lr=0.01,0.02"
COMPARISON = f"compare init=[{BERT},{MODERNBERT}] suite=suite.yaml output=comparison format=json"
SUITE = """\
seeds: [0, 1]
learning_rates: [0.01]
finetune: {max_length: 32, train: {epochs: 1, batch_size: 8, precision: fp32}}
tasks:
  kinds: {task: classify, data: tasks/classify, metric: accuracy}
"""
