"""Compare `recipe=fast` with the paper's recipe: learning-rate sweeps, an ablation, and fine-tuning of the results.

    python benchmarks/recipes.py CORPUS GLUE_FOLDER WORK_FOLDER [--chart recipes.png]

Every run has batches of 32 at length 128, a vocabulary of 8,192 trained on the corpus, one thread, fp32 and the same
ZeRO stage. It takes about five hours of one core, and skips the runs that the work folder already holds. The chart
needs matplotlib.
"""

import argparse
import itertools
import json
import os
from pathlib import Path
from typing import NamedTuple

from runs import call, read_metrics, small_vocabulary_shards


class Run(NamedTuple):
    steps: int
    evaluations: int
    settings: str


class Task(NamedTuple):
    folder: str
    metric: str
    settings: str
    learning_rates: dict[str, float]  # by optimizer


LONG = 4050  # steps, which hold 16M tokens
SHORT = LONG // 10
EVERY_RUN = "zero.stage=0 train.precision=fp32 wandb.mode=disabled"  # times are comparable only at one ZeRO stage
PRETRAINING = "model=tiny train.batch_size=32 train.log_every=50 train.eval_examples=2048"
PAPER = "train.warmup=0.1 model.dropout=0"
FAST = "recipe=fast"
CANDIDATE = f"{FAST} model.frequency_bias=true"  # the ablation's baseline
ABLATIONS = {
    "lr0.0015": "optimizer.lr=0.0015",
    "lr0.006": "optimizer.lr=0.006",
    "bert": "model.architecture=bert model.max_position_embeddings=512",
    "stored-masks": "objective.masks=stored objective.mask_rate=null",
    "window-128": "model.local_attention=128",
    "no-scaled-init": "model.scaled_init=false",
    "adamw": "optimizer=adamw",
    "pairs": "objective.pairs=true",
    "linear": "train.schedule=linear",
}
RUNS = {
    **{f"paper-lr{lr}": Run(LONG, 10, f"{PAPER} optimizer.lr={lr}") for lr in (0.0005, 0.001, 0.002)},
    "paper-dropout": Run(LONG, 10, f"{PAPER} optimizer.lr=0.001 model.dropout=0.1"),
    "paper-seed1": Run(LONG, 10, f"{PAPER} optimizer.lr=0.001 seed=1"),
    "paper-longest": Run(6500, 10, f"{PAPER} optimizer.lr=0.001"),
    "fast": Run(SHORT, 1, FAST),
    "fast-seed1": Run(SHORT, 5, f"{FAST} seed=1"),
    "fast-longest": Run(4600, 10, FAST),
    "fast-untrained": Run(0, 1, FAST),
    "candidate": Run(SHORT, 5, CANDIDATE),
    **{f"candidate-{name}": Run(SHORT, 1, f"{CANDIDATE} {change}") for name, change in ABLATIONS.items()},
    "mini-paper": Run(200, 1, f"{PAPER} model=mini optimizer.lr=0.001"),
    "mini-fast": Run(200, 1, f"{FAST} model=mini"),
}
DOWNSTREAM = {
    "fast, random weights": "fast-untrained",
    "paper": "paper-longest",
    "fast": "fast-longest",
    "BERT-Tiny": None,
}
TASKS = {
    "stsb": Task("STS-B", "pearson", "train.epochs=4 seeds=[0,1,2]", {"adamw": 3e-4, "muon": 2e-3}),
    "sst2": Task("SST-2", "accuracy", "train.epochs=1", {"adamw": 3e-4, "muon": 1e-3}),
}


def cpu_seconds_of_children() -> float:
    times = os.times()
    return times.children_user + times.children_system


def timing_file(work: Path, name: str) -> Path:
    return work / "runs" / f"{name}.seconds"


def cpu_minutes(work: Path, name: str) -> float:
    return float(timing_file(work, name).read_text()) / 60


def pretrain(work: Path, name: str) -> None:
    run = RUNS[name]
    output = work / "runs" / name
    if not timing_file(work, name).exists():
        words = [f"data={work / 'shards'}", f"output={output}", f"train.steps={run.steps}"]
        words += [f"train.eval_every={max(1, run.steps // run.evaluations)}"]
        words += f"{EVERY_RUN} {PRETRAINING} {run.settings}".split()
        before = cpu_seconds_of_children()
        call(["-m", "bertscale", "train", *words], threads=1)
        timing_file(work, name).write_text(str(cpu_seconds_of_children() - before))
    last = read_metrics(output)[-1]
    tokens = last.get("train/tokens", 0) / 1e6
    minutes = cpu_minutes(work, name)
    print(f"{name:<26} {tokens:5.2f}M tokens, {minutes:4.1f} CPU minutes: {last['eval/mlm_loss']:.3f}", flush=True)


def finetune(work: Path, glue: Path, name: str | None, task_name: str, optimizer: str) -> str:
    """Fine-tune the model of the run `name`, or else Google's BERT-Tiny, and return its score as text."""
    task = TASKS[task_name]
    output = work / "tuned" / f"{name or 'bert-tiny'}-{task_name}-{optimizer}"
    if not (output / "results.json").exists():
        init = work / "runs" / name / "model" if name else "google/bert_uncased_L-2_H-128_A-2"
        words = [f"init={init}", f"task={task_name}", f"output={output}"]
        words += [f"train_file={glue / task.folder / 'train.tsv'}", f"eval_file={glue / task.folder / 'dev.tsv'}"]
        words += [f"optimizer={optimizer}", f"optimizer.lr={task.learning_rates[optimizer]}"]
        words += f"{EVERY_RUN} {task.settings}".split()
        call(["-m", "bertscale", "finetune", *words], threads=1)
    results = json.loads((output / "results.json").read_text())
    score = f"{task_name} {results[task.metric]:.1f}"
    if "std" in results:
        score += f" ± {results['std'][task.metric]:.1f}"
    return score


def draw(work: Path, picture: Path) -> None:
    """Plot the loss curves. A run's CPU time, start-up and evaluation included, is spread evenly over its tokens."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for name, run in RUNS.items():
        if run.evaluations == 1:
            continue
        rows = [row for row in read_metrics(work / "runs" / name) if "eval/mlm_loss" in row]
        tokens = [row["train/tokens"] / 1e6 for row in rows]
        losses = [row["eval/mlm_loss"] for row in rows]
        minutes = cpu_minutes(work, name)
        style = {"marker": ".", "linestyle": "--" if name.startswith("paper") else "-", "label": name}
        by_tokens.plot(tokens, losses, **style)
        by_time.plot([minutes * count / tokens[-1] for count in tokens], losses, **style)
    by_tokens.set(xlabel="million tokens", ylabel="held-out MLM loss")
    by_time.set(xlabel="CPU minutes")
    figure.legend(*by_time.get_legend_handles_labels(), loc="outside right center", frameon=False)
    for axes in (by_tokens, by_time):
        axes.grid(alpha=0.3)
    figure.savefig(picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus")
    parser.add_argument("glue", type=Path, help="holds STS-B and SST-2")
    parser.add_argument("work", type=Path)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    work = options.work
    small_vocabulary_shards(options.corpus, work)
    for name in RUNS:
        pretrain(work, name)
    for optimizer, (label, name) in itertools.product(("adamw", "muon"), DOWNSTREAM.items()):
        scores = (finetune(work, options.glue, name, task, optimizer) for task in TASKS)
        print(f"{label:<22}{optimizer:<6}", *scores, sep="   ", flush=True)
    if options.chart:
        draw(work, options.chart)


if __name__ == "__main__":
    main()
