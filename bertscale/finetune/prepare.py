"""From settings to tokenized data and a head. All that can be wrong with the files is found here, before any step."""

import dataclasses
import logging
from dataclasses import dataclass
from typing import Any

from bertscale.config.finetune import FinetuneConfig
from bertscale.errors import UserError
from bertscale.finetune.splits import find_splits, fingerprint, hold_out
from bertscale.finetune.task import Encoded, TaskSettings, make_task, warn_of_losses
from bertscale.finetune.tasks import KINDS, choose_head, has_pair, head_kind, read_items
from bertscale.model.folder import ModelFolder, open_model
from bertscale.model.heads import Head
from bertscale.readers.inputs import InputFile
from bertscale.text.tokenizer import Tokenizer, load_tokenizer

logger = logging.getLogger(__name__)

_DECISIVE = ("text_field", "pair_field", "label_field", "max_length", "stride", "max_answer_length", "null_threshold")


@dataclass(frozen=True)
class Split:
    items: list[Any]
    encoded: Encoded

    def summary(self) -> dict[str, int]:
        return {"records": len(self.items), "examples": len(self.encoded.examples), **+self.encoded.counts}


@dataclass(frozen=True)
class Prepared:
    task: TaskSettings
    init: ModelFolder
    tokenizer: Tokenizer
    head: Head
    keeps_head: bool
    train: Split
    evals: dict[str, Split]
    tests: dict[str, Split]
    identity: dict[str, Any]  # what a resumed run may not change

    def summary(self) -> dict[str, dict[str, int]]:
        splits = {"train": self.train} | {label("dev", name): split for name, split in self.evals.items()}
        splits |= {label("test", name): split for name, split in self.tests.items()}
        return {name: split.summary() for name, split in splits.items() if split.items}


def label(split: str, name: str) -> str:
    """What a set is called in files and messages: dev, or dev_matched."""
    return name if name.startswith(split) else f"{split}_{name}"


def prepare(config: FinetuneConfig) -> Prepared:
    files, init, kind = find_splits(config), open_model(config.init), KINDS[head_kind(config.task)]
    tokenizer = load_tokenizer(config.init)
    if tokenizer.size > init.config.vocab_size:
        raise UserError(
            f"init={config.init} has {tokenizer.size:,} tokens, and only {init.config.vocab_size:,} embeddings."
        )
    task = make_task(config.task, config, init.config.max_position_embeddings, config.label_field)

    def read(inputs: list[InputFile], labelled: bool) -> list[Any]:
        nonlocal task
        items = list(read_items(kind, inputs, task, config.encoding, labelled))
        if items:  # what is read later must be of the same form
            task = dataclasses.replace(task, has_pairs=has_pair(items[0]))
        return items

    train = read(files.train, True)
    evals = {name: read(inputs, True) for name, inputs in files.eval.items()}
    tests = {name: read(inputs, False) for name, inputs in files.test.items()}
    labels = kind.labels(train or [item for items in evals.values() for item in items], task)
    head, keeps_head = choose_head(init, task, labels, trains=config.train.epochs > 0)
    if not evals and config.holdout:
        train, evals["dev"] = hold_out(train, config.holdout)
        logger.info(f"There is no eval_file=, so {len(evals['dev']):,} records are held out to score.")

    def encode(items: list[Any], what: str) -> Split:
        encoded = kind.encode(items, task, head, tokenizer)
        warn_of_losses(encoded.counts, len(items), what)
        return Split(items, encoded)

    identity = {key: getattr(task, key) for key in _DECISIVE} | {
        "task": task.name,
        "encoding": config.encoding,
        "init": init.fingerprint(),
        "tokenizer": tokenizer.fingerprint,
        "labels": list(head.labels),
        "train_file": fingerprint(files.train),
        "eval_file": {name: fingerprint(inputs) for name, inputs in files.eval.items()},
        "holdout": None if files.eval else config.holdout,
    }
    prepared = Prepared(
        task,
        init,
        tokenizer,
        head,
        keeps_head,
        encode(train if config.train.epochs else [], "train"),
        {name: encode(items, label("dev", name)) for name, items in evals.items()},
        {name: encode(items, label("test", name)) for name, items in tests.items()},
        identity,
    )
    sizes = ", ".join(f"{name} {counts['records']:,}" for name, counts in prepared.summary().items())
    form = "Pairs" if task.has_pairs else "Records"
    logger.info(f"{form}: {sizes}." + (f" Labels: {', '.join(head.labels[:30])}." if head.labels[1:] else ""))
    return prepared
