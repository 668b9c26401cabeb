"""Continue a published model under recipe=fast at several learning rates, and see what it gains and forgets.

    python benchmarks/continued_rate.py MODEL SPECIALIST GENERAL STSB_DEV WORK_FOLDER --rates 3e-3 default [--steps 100]

Each run trains on the specialist corpus, and is scored on the held-out documents of both. STS-B is scored with no
fine-tuning, by the cosine of the mean of each sentence's last hidden states in `transformers`.
"""

import argparse
import csv
from pathlib import Path

import torch
import transformers
from runs import read_metrics
from scipy import stats

import bertscale.api

SHARDING = "max_length=128 pair_task=none dupe_factor=1 holdout=0.05"
TRAINING = "recipe=fast train.batch_size=16 train.eval_at_start=true train.eval_examples=200 wandb.mode=disabled"


@torch.no_grad()
def spearman(source: str | Path, stsb: Path) -> float:
    with stsb.open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModel.from_pretrained(source)

    def embed(texts: list[str]) -> torch.Tensor:
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        return (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)

    rows.sort(key=lambda row: len(row["sentence1"]))
    batches = [rows[start : start + 32] for start in range(0, len(rows), 32)]
    first, second = (
        torch.cat([embed([row[key] for row in batch]) for batch in batches]) for key in ("sentence1", "sentence2")
    )
    return 100 * stats.spearmanr(torch.cosine_similarity(first, second), [float(row["score"]) for row in rows])[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "specialist", "general"):
        parser.add_argument(name)
    parser.add_argument("stsb", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--rates", nargs="+", required=True)
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    for name in ("specialist", "general"):
        bertscale.api.shard(*SHARDING.split(), input=getattr(args, name), output=args.work / name, tokenizer=args.model)
    common = [f"init={args.model}", f"train.steps={args.steps}", *TRAINING.split(), "faults.max_high_steps=null"]
    common += [f"data={args.work / 'specialist'}", f"validation.general={args.work / 'general'}"]

    def show(name: str, row: dict[str, float], model: str | Path) -> None:
        losses = f"{row['eval/mlm_loss']:.2f} | {row['eval/general/mlm_loss']:.2f}"
        print(f"| {name} | {losses} | {spearman(model, args.stsb):.1f} |", flush=True)

    print("| learning rate | MLM loss, specialist | MLM loss, general | STS-B, Spearman |\n|---|---|---|---|")
    for rate in args.rates:
        run = args.work / f"{rate}-{args.steps}"
        outcome = bertscale.api.train(*common, *([] if rate == "default" else [f"optimizer.lr={rate}"]), output=run)
        before, *rows = read_metrics(run)
        if rate == args.rates[0]:
            show("before", before, args.model)
        show(f"{max(row['train/lr'] for row in rows):g}", rows[-1], outcome.model)


if __name__ == "__main__":
    main()
