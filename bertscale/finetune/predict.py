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
from bertscale.finetune.kind import Item, Prediction, warn_of_shortfalls, with_ids
from bertscale.finetune.reading import read_items
from bertscale.finetune.settings import STORED_KEY, TaskSettings, task_settings
from bertscale.finetune.tasks import classification, kind_of_head
from bertscale.model.fill_mask import MaskFiller
from bertscale.model.folder import ModelFolder, open_model
from bertscale.model.heads import Head, load_task_model, stored_head
from bertscale.monitor.console import SECONDS_BETWEEN_LINES
from bertscale.readers.inputs import find_inputs
from bertscale.readers.records import checked
from bertscale.runtime import hardware
from bertscale.runtime.cluster import Cluster
from bertscale.runtime.faults import explaining_faults
from bertscale.runtime.feed import Evaluator, evaluator
from bertscale.text.tokenizer import load_tokenizer

logger = logging.getLogger(__name__)

_BATCHES_HELD = 16


@dataclass(frozen=True)
class _Predictor:
    apply: Callable[[list[Any]], tuple[list[Prediction], Counter[str]]]  # also counts the items that lost something
    check: Callable[[Item], object] = lambda item: None  # raises for an item that `apply` would refuse


def predict(config: PredictConfig) -> dict[str, Any] | str:
    """Return the prediction for `text`, or a line that says what was written to `output`."""
    if config.output and storage.is_remote(config.output):
        raise UserError(f"output={config.output}: predictions are written to a local file.")
    if config.output and Path(config.output).exists():
        raise UserError(f"output={config.output} exists. Name a new file, or remove that one.")
    inputs = [file for pattern in config.input or () for file in find_inputs([pattern])]
    folder = open_model(config.init)
    head = stored_head(folder)
    task = _settings(config, folder, head)
    kind = kind_of_head(head) if head else classification  # masked texts are read as those to classify are

    def read() -> Iterator[Item]:
        return read_items(kind, inputs, task, config.format, config.encoding, labelled=False)

    with explaining_faults():
        predictor = _task_predictor(config, folder, head, task) if head else _mask_predictor(config, folder)
        if config.output:
            total = sum(1 for _ in map(predictor.check, read()))  # a bad last row must not cost the whole job
            _stream(predictor, read(), total, config.batch_size * _BATCHES_HELD, Path(config.output))
            return f"{config.output}: {total:,} predictions"
        text = checked(config.text or "", "text=")
        pair = checked(config.pair, "pair=") if config.pair else None
        [prediction], counts = predictor.apply([kind.typed_item(text, pair, task, config.init)])
    warn_of_shortfalls(counts, 1, "text=")
    return prediction


def _settings(config: PredictConfig, folder: ModelFolder, head: Head | None) -> TaskSettings:
    """What the user does not set is as it was in fine-tuning, where that was ours."""
    stored = folder.fields.get(STORED_KEY, {})
    inherited = ("null_threshold",) if config.max_length else ("null_threshold", "max_length", "stride")
    config = dataclasses.replace(config, **{key: stored.get(key) for key in inherited if getattr(config, key) is None})
    task = task_settings(stored.get("name", ""), config, folder.config.max_position_embeddings)
    return dataclasses.replace(
        task,
        has_pairs=stored.get("has_pairs") if head else False,
        trained_text_field=stored.get("text_field"),
        trained_pair_field=stored.get("pair_field"),
    )


def _stream(predictor: _Predictor, items: Iterator[Item], total: int, chunk_size: int, output: Path) -> None:
    done = 0
    shortfalls = Counter[str]()
    last_line = time.monotonic()
    with files.atomic(output) as partial, partial.open("w", encoding="utf-8") as file:
        for chunk in iter(lambda: list(islice(items, chunk_size)), []):
            predictions, counts = predictor.apply(chunk)
            file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in with_ids(chunk, predictions, done))
            done += len(chunk)
            shortfalls += counts
            if time.monotonic() - last_line >= SECONDS_BETWEEN_LINES:
                last_line = time.monotonic()
                logger.info(f"{done:,} of {total:,} records")
    warn_of_shortfalls(shortfalls, total, "the input")


def inference(folder: ModelFolder, head: Head, precision: Precision, cluster: Cluster, batch_size: int) -> Evaluator:
    """Return what runs a fine-tuned model as it is stored, with a whole copy on each rank."""
    dtype = hardware.DTYPES[hardware.choose_precision(precision, cluster.device)]
    model = load_task_model(folder, folder.config, head, keep_head=True).eval().to(cluster.device, dtype)
    return evaluator(model, cluster, batch_size)


def _task_predictor(config: PredictConfig, folder: ModelFolder, head: Head, task: TaskSettings) -> _Predictor:
    if folder.fields.get("problem_type") == "multi_label_classification":
        raise UserError(f"init={config.init} gives several labels to a text, and bertscale predicts just one.")
    tokenizer = load_tokenizer(config.init)
    run = inference(folder, head, config.precision, Cluster(0, 1, hardware.local_device()), config.batch_size)

    def apply(items: list[Item]) -> tuple[list[Prediction], Counter[str]]:
        encoded = kind_of_head(head).encode(items, task, head, tokenizer)
        logits, _ = run_model(run, encoded.examples)
        return encoded.decode(logits), encoded.counts

    return _Predictor(apply)


def _mask_predictor(config: PredictConfig, folder: ModelFolder) -> _Predictor:
    filler = MaskFiller.load(folder)
    device = hardware.local_device()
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
        ids = [encode(item) for item in items]
        masks = []
        for start in range(0, len(ids), config.batch_size):
            masks += filler.fill(ids[start : start + config.batch_size], config.top_k)
        return [prediction(*parts) for parts in zip(items, ids, masks, strict=True)], Counter()

    return _Predictor(apply, check=encode)
