"""Adapt BERT-Tiny to a specialist corpus, with and without a fifth of general text, and see what it gains and forgets.

    python benchmarks/adaptation.py SPECIALIST GENERAL WORK_FOLDER [--steps 500] [--minimal-pairs BLIMP]

Both runs have the same steps, batch and learning rate. They are scored on the held-out documents of both corpora,
before the first step and after the last. Shards and runs that the work folder already holds are kept.
"""

import argparse
from pathlib import Path

from runs import call, read_metrics

import bertscale.api

MODEL = "google/bert_uncased_L-2_H-128_A-2"
SHARDING = "max_length=128 pair_task=none dupe_factor=1 holdout=0.05"
TRAINING = "train.batch_size=32 optimizer.lr=0.0005 train.warmup=0.06 objective.masks=token train.precision=fp32"
SCORING = "train.eval_at_start=true train.eval_examples=2000 wandb.mode=disabled"
COLUMNS = {
    "eval/specialist/mlm_loss": "MLM loss, specialist",
    "eval/general/mlm_loss": "MLM loss, general",
    "eval/minimal_pairs/accuracy": "minimal pairs",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("specialist")
    parser.add_argument("general")
    parser.add_argument("work", type=Path)
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--minimal-pairs")
    args = parser.parse_args()

    specialist = args.work / "specialist"
    general = args.work / "general"
    for corpus, shards in (args.specialist, specialist), (args.general, general):
        bertscale.api.shard(*SHARDING.split(), input=corpus, output=shards, tokenizer=MODEL)

    common = [f"init={MODEL}", f"train.steps={args.steps}", *TRAINING.split(), *SCORING.split()]
    common.append(f"mixture.specialist.data={specialist}")
    if args.minimal_pairs:
        common.append(f"minimal_pairs.data={args.minimal_pairs}")
    runs = {
        "alone": [f"validation.general={general}"],
        "mixed": ["mixture.specialist.weight=4", f"mixture.general.data={general}", "mixture.general.weight=1"],
    }
    rows = {}
    for name, settings in runs.items():
        run = args.work / f"{name}-{args.steps}"
        call(["-m", "bertscale", "train", f"output={run}", *common, *settings], threads=1)
        rows[f"{name}, before"], *_, rows[f"{name}, after"] = read_metrics(run)

    keys = [key for key in COLUMNS if key in rows["mixed, after"]]
    print(f"| | {' | '.join(COLUMNS[key] for key in keys)} |")
    print("|---" * (len(keys) + 1) + "|")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(f'{row[key]:.3f}' for key in keys)} |")


if __name__ == "__main__":
    main()
