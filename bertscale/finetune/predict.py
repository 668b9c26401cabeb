"""`bertscale predict`: a text, or every record of some files, through a model with any head."""

import dataclasses
import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from bertscale import files, storage
from bertscale.config.finetune import PredictConfig
from bertscale.config.loop import Precision
from bertscale.errors import UserError
from bertscale.finetune.examples import run_model
from bertscale.finetune.squad import Question
from bertscale.finetune.task import STORED, Item, Prediction, TaskSettings, make_task, warn_of_losses
from bertscale.finetune.tasks import KINDS, classification, read_items, with_ids
from bertscale.finetune.tasks.tagging import Sentence
from bertscale.model.fill_mask import MaskFiller
from bertscale.model.folder import ModelFolder, open_model
from bertscale.model.heads import Head, load_task_model, stored_head
from bertscale.monitor.console import SECONDS_BETWEEN_LINES
from bertscale.readers.inputs import find_inputs
from bertscale.readers.records import checked
from bertscale.text.tokenizer import load_tokenizer
from bertscale.train import hardware
from bertscale.train.cluster import Cluster
from bertscale.train.faults import explaining_faults
from bertscale.train.feed import evaluator
from bertscale.train.job import Evaluator

logger = logging.getLogger(__name__)

_BATCHES_HELD = 16


@dataclass(frozen=True)
class _Predictor:
    apply: Callable[[list[Any]], tuple[list[Prediction], Counter[str]]]
    check: Callable[[Item], object] = lambda item: None


def predict(config: PredictConfig) -> dict[str, Any] | str:
    """The prediction for `text`, or a line that says what was written to `output`."""
    if config.output and storage.is_remote(config.output):
        raise UserError(f"output={config.output}: predictions are written to a local file.")
    if config.output and Path(config.output).exists():
        raise UserError(f"output={config.output} exists. Name a new file, or remove that one.")
    inputs = [file for pattern in config.input or () for file in find_inputs([pattern])]
    folder = open_model(config.init)
    head = stored_head(folder)
    task = _task(config, folder, head)

    def read() -> Iterator[Item]:
        return read_items(KINDS[head.kind if head else "sequence"], inputs, task, config.encoding, labelled=False)

    with explaining_faults():
        predictor = _task_predictor(config, folder, head, task) if head else _mask_predictor(config, folder)
        if config.output:
            total = sum(1 for _ in map(predictor.check, read()))  # a bad last row must not cost the whole job
            _stream(predictor, read(), total, config.batch_size * _BATCHES_HELD, Path(config.output))
            return f"{config.output}: {total:,} predictions"
        [prediction], counts = predictor.apply([_typed(config, head, task)])
    warn_of_losses(counts, 1, "text=")
    return prediction


def _task(config: PredictConfig, folder: ModelFolder, head: Head | None) -> TaskSettings:
    """What the user does not set is as it was in fine-tuning, where that was ours."""
    stored = folder.fields.get(STORED, {})
    inherited = ("null_threshold",) if config.max_length else ("null_threshold", "max_length", "stride")
    config = dataclasses.replace(config, **{key: stored.get(key) for key in inherited if getattr(config, key) is None})
    task = make_task(stored.get("name", ""), config, folder.config.max_position_embeddings)
    return dataclasses.replace(
        task,
        has_pairs=stored.get("has_pairs") if head else False,
        also_text=stored.get("text_field"),
        also_pair=stored.get("pair_field"),
    )


def _typed(config: PredictConfig, head: Head | None, task: TaskSettings) -> Item:
    text, pair = checked(config.text or "", "text="), config.pair and checked(config.pair, "pair=")
    kind = head and head.kind
    takes_pair = True if kind == "span" else task.has_pairs if kind == "sequence" else False
    if takes_pair and not pair:
        what = "the passage that holds the answer" if kind == "span" else "the second text"
        raise UserError(f"init={config.init} takes two texts. Give {what} as pair=.")
    if takes_pair is False and pair:
        raise UserError(f"init={config.init} takes one text, so leave pair= out.")
    if kind == "span":
        return Question("text=", None, pair or "", text, [])
    return (
        Sentence("text=", None, text, None, [])
        if kind == "token"
        else classification.Text("text=", None, text, pair, None)
    )


def _stream(predictor: _Predictor, items: Iterator[Item], total: int, held: int, output: Path) -> None:
    done, losses, last_line = 0, Counter[str](), time.monotonic()
    with files.atomic(output) as partial, partial.open("w", encoding="utf-8") as file:
        while chunk := list(islice(items, held)):
            predictions, counts = predictor.apply(chunk)
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in with_ids(chunk, predictions, done))
            done, losses = done + len(chunk), losses + counts
            if time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                logger.info(f"{done:,} of {total:,} records")
    warn_of_losses(losses, total, "the input")


def inference(folder: ModelFolder, head: Head, precision: Precision, cluster: Cluster, batch_size: int) -> Evaluator:
    """Runs a fine-tuned model as it is stored, with a whole copy on each rank."""
    dtype = hardware.DTYPES[hardware.choose_precision(precision, cluster.device)]
    model = load_task_model(folder, folder.config, head, keep_head=True).eval().to(cluster.device, dtype)
    return evaluator(model, cluster, batch_size)


def _task_predictor(config: PredictConfig, folder: ModelFolder, head: Head, task: TaskSettings) -> _Predictor:
    if folder.fields.get("problem_type") == "multi_label_classification":
        raise UserError(f"init={config.init} gives several labels to a text, and bertscale predicts just one.")
    tokenizer = load_tokenizer(config.init)
    run = inference(folder, head, config.precision, Cluster(0, 1, hardware.local_device()), config.batch_size)

    def apply(items: list[Item]) -> tuple[list[Prediction], Counter[str]]:
        encoded = KINDS[head.kind].encode(items, task, head, tokenizer)
        return encoded.decode(run_model(run, encoded.examples)[0]), encoded.counts

    return _Predictor(apply)


def _mask_predictor(config: PredictConfig, folder: ModelFolder) -> _Predictor:
    filler, device = MaskFiller.load(folder), hardware.local_device()
    mask_id = filler.tokenizer.mask_id
    filler.model.to(device, hardware.DTYPES[hardware.choose_precision(config.precision, device)])
    filler.model.encoder.register_forward_pre_hook(lambda _, inputs: (hardware.to_device(inputs[0], device),))

    def encode(item: Item) -> list[int]:
        try:
            return filler.encode(item.text)
        except UserError as error:
            raise UserError(f"{item.place}: {error}" if config.input else str(error)) from error

    def prediction(item: Item, ids: list[int], masks: list[list[dict[str, Any]]]) -> Prediction:
        best = (candidates[0]["id"] for candidates in masks)
        filled = filler.tokenizer.decode([next(best) if i == mask_id else i for i in ids[1:-1]])
        scores: list[dict[str, float]] = [{} for _ in masks]
        for shown, candidates in zip(scores, masks, strict=True):
            for candidate in candidates:  # byte-level BPE has a word with and without its space: keep the likelier
                shown.setdefault(candidate["token"], candidate["score"])
        return {"text": item.text, "filled": filled, "masks": scores}

    def apply(items: list[Item]) -> tuple[list[Prediction], Counter[str]]:
        ids, size = [encode(item) for item in items], config.batch_size
        masks = [
            row for start in range(0, len(ids), size) for row in filler.fill(ids[start : start + size], config.top_k)
        ]
        return [prediction(*parts) for parts in zip(items, ids, masks, strict=True)], Counter()

    return _Predictor(apply, check=encode)
