"""The record of how files/ was made, by commit ba7bd01, from the tokenizers of tests/text/stock_tokenizers.py.

That release put every pair in BERT's frame, and left Unigram scores out of a fingerprint. It is never run again.
"""

import json
import random
import shutil
from contextlib import chdir
from pathlib import Path

import torch
import transformers

from bertscale import api
from tests.stored.release_1_pairs import cases
from tests.text import stock_tokenizers

rng = random.Random(0)


def sentence():
    return " ".join(["Anna", *rng.choices([*stock_tokenizers.WORDS[:12], "zigzag"], k=rng.randint(1, 4))]) + "."


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_inputs():
    write_rows("corpus.jsonl", [{"text": " ".join(sentence() for _ in range(4))} for _ in range(20)])
    write_rows("pairs.jsonl", [{"text": sentence(), "pair": sentence(), "label": row % 2} for row in range(16)])
    stock_tokenizers.save("roberta", "roberta")
    tokenizer = stock_tokenizers.xlm_roberta()
    tokenizer.save_pretrained("xlm-roberta")  # with a BERT's weights, as in the multilingual MiniLM
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    shape["max_position_embeddings"] = 32
    config = transformers.BertConfig(vocab_size=len(tokenizer), initializer_range=0.5, **shape)
    transformers.BertForPreTraining(config).save_pretrained("xlm-roberta")


def cut_as_if_killed(run):
    for path in [*run.glob("*"), *run.glob("checkpoints/*")]:
        if path.name not in ("config.yaml", "metrics.jsonl", "checkpoints", "step-2"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    lines = (run / "metrics.jsonl").read_text().splitlines(keepends=True)
    (run / "metrics.jsonl").write_text("".join(lines[:2]))


if __name__ == "__main__":
    cases.STORED.mkdir()
    with chdir(cases.STORED):
        make_inputs()
        for name, line in cases.SHARDS.items():
            api.shard(*line.split(), f"output={name}")
            job = Path(name, "job.json")
            job.write_text(job.read_text().replace(str(cases.STORED), cases.ELSEWHERE))
            Path(name, ".lock").unlink(missing_ok=True)
        tokens = {}
        for command, line in cases.RUNS.items():
            getattr(api, command)(*line.split())
            tokens[command] = cases.tokens(Path(command))
            cut_as_if_killed(Path(command))
        Path("tokens.json").write_text(json.dumps(tokens) + "\n")
