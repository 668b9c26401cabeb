"""`recipe=fast` beside the paper's recipe: learning-rate sweeps, an ablation, and fine-tuning of the results.

    python benchmarks/recipes.py CORPUS GLUE_FOLDER WORK_FOLDER [--chart docs/recipes.png]

Batch 32 at length 128, with a vocabulary of 8,192 trained on the corpus. Each run has one thread. It takes about five
hours of one core, and skips the runs that the work folder already holds. The chart needs matplotlib.
"""

import argparse
import itertools
import json
import os
from pathlib import Path

from runs import call, read_metrics

import bertscale.api

LONG, SHORT = 4050, 405  # steps: 16M tokens, and a tenth of that
PAPER = "train.warmup=0.1 model.dropout=0"
FAST = "recipe=fast zero.stage=0"
CANDIDATE = f"{FAST} model.frequency_bias=true"  # all that was tried; `fast` is this less what did not help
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
# The steps, the evaluations and the settings.
RUNS = {
    **{f"paper-lr{lr}": (LONG, 10, f"{PAPER} optimizer.lr={lr}") for lr in (0.0005, 0.001, 0.002)},
    "paper-dropout": (LONG, 10, f"{PAPER} optimizer.lr=0.001 model.dropout=0.1"),
    "paper-seed1": (LONG, 10, f"{PAPER} optimizer.lr=0.001 seed=1"),
    "paper-half-hour": (6500, 10, f"{PAPER} optimizer.lr=0.001"),
    "fast": (SHORT, 1, FAST),
    "fast-seed1": (SHORT, 5, f"{FAST} seed=1"),
    "fast-half-hour": (4600, 10, FAST),
    "fast-untrained": (0, 1, FAST),
    "candidate": (SHORT, 5, CANDIDATE),
    **{f"candidate-{name}": (SHORT, 1, f"{CANDIDATE} {change}") for name, change in ABLATIONS.items()},
    "mini-paper": (200, 1, f"{PAPER} model=mini optimizer.lr=0.001"),
    "mini-fast": (200, 1, f"{FAST} model=mini"),
}
DOWNSTREAM = {
    "fast, random weights": "fast-untrained",
    "paper": "paper-half-hour",
    "fast": "fast-half-hour",
    "BERT-Tiny": None,
}
# The folder, the metric, the settings, and the rate of each optimizer. Every model gets them all.
TASKS = {
    "stsb": ("STS-B", "pearson", "train.epochs=4 seeds=[0,1,2]", {"adamw": 3e-4, "muon": 2e-3}),
    "sst2": ("SST-2", "accuracy", "train.epochs=1", {"adamw": 3e-4, "muon": 1e-3}),
}


def pretrain(work: Path, name: str) -> None:
    steps, evaluations, settings = RUNS[name]
    run, timing = work / "runs" / name, work / "runs" / f"{name}.seconds"
    if not timing.exists():
        words = [f"data={work / 'shards'}", f"output={run}", "model=tiny", "train.batch_size=32", "train.log_every=50"]
        words += [
            f"train.steps={steps}",
            f"train.eval_every={max(1, steps // evaluations)}",
            "train.eval_examples=2048",
        ]
        before = sum(os.times()[2:4])
        call(["-m", "bertscale", "train", *words, "wandb.mode=disabled", *settings.split()], threads=1)
        timing.write_text(str(sum(os.times()[2:4]) - before))
    last, minutes = read_metrics(run)[-1], float(timing.read_text()) / 60
    tokens = last.get("train/tokens", 0) / 1e6
    print(f"{name:<26} {tokens:5.2f}M tokens, {minutes:4.1f} CPU minutes: {last['eval/mlm_loss']:.3f}", flush=True)


def finetune(work: Path, glue: Path, name: str | None, task: str, optimizer: str) -> str:
    folder, metric, settings, rates = TASKS[task]
    output = work / "tuned" / f"{name or 'bert-tiny'}-{task}-{optimizer}"
    if not (output / "results.json").exists():
        init = work / "runs" / name / "model" if name else "google/bert_uncased_L-2_H-128_A-2"
        words = [f"init={init}", f"task={task}", f"output={output}", "zero.stage=0", "wandb.mode=disabled"]
        words += [f"train_file={glue / folder / 'train.tsv'}", f"eval_file={glue / folder / 'dev.tsv'}"]
        words += [f"optimizer={optimizer}", f"optimizer.lr={rates[optimizer]}"]
        call(["-m", "bertscale", "finetune", *words, *settings.split()], threads=1)
    results = json.loads((output / "results.json").read_text())
    return f"{task} {results[metric]:.1f}" + (f" ± {results['std'][metric]:.1f}" if "std" in results else "")


def draw(work: Path, picture: Path) -> None:
    """A run's CPU time, start-up and evaluation included, is spread evenly over its tokens."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for name in (name for name, (_, evaluations, _) in RUNS.items() if evaluations > 1):
        rows = [row for row in read_metrics(work / "runs" / name) if "eval/mlm_loss" in row]
        tokens, losses = [row["train/tokens"] / 1e6 for row in rows], [row["eval/mlm_loss"] for row in rows]
        minutes = float((work / "runs" / f"{name}.seconds").read_text()) / 60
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
    if not (work / "tokenizer").exists():
        bertscale.api.vocab(input=options.corpus, output=work / "tokenizer", size=8192, strip_accents=True)
    if not (work / "shards/manifest.json").exists():
        bertscale.api.shard(input=options.corpus, output=work / "shards", tokenizer=work / "tokenizer", dupe_factor=2)
    for name in RUNS:
        pretrain(work, name)
    for optimizer, (label, name) in itertools.product(("adamw", "muon"), DOWNSTREAM.items()):
        scores = (finetune(work, options.glue, name, task, optimizer) for task in TASKS)
        print(f"{label:<22}{optimizer:<6}", *scores, sep="   ", flush=True)
    if options.chart:
        draw(work, options.chart)


if __name__ == "__main__":
    main()
