"""Predicting a run's dev and test sets, and writing their files."""

import functools
import json
import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from bertscale import files
from bertscale.config.finetune import FinetuneConfig
from bertscale.finetune.examples import run_model
from bertscale.finetune.glue import GLUE, submission, submitted_set
from bertscale.finetune.kind import Prediction
from bertscale.finetune.predict import inference
from bertscale.finetune.prepare import EncodedSet, Prepared, set_name
from bertscale.finetune.scoring.prediction_rows import has_several_files, json_line, prediction_rows
from bertscale.finetune.scoring.thresholds import Thresholds, stored_thresholds
from bertscale.finetune.tasks import multilabel
from bertscale.model.folder import open_model
from bertscale.runtime.cluster import Cluster
from bertscale.runtime.feed import Evaluator


class SetPredictions(NamedTuple):
    rows: list[Prediction]
    loss: float
    thresholds: Thresholds | None  # by which a multi-label model gave its labels


def predict_set(
    run: Evaluator, split: EncodedSet, output: Path, name: str, cluster: Cluster, thresholds: Thresholds | None
) -> SetPredictions:
    """Every rank gets all the predictions, and the first writes them. With no `thresholds`, this set chooses them."""
    logits, loss = run_model(run, split.encoded.examples)
    decode = split.encoded.decode
    if isinstance(decode, multilabel.Decoder):
        thresholds = thresholds or decode.best_thresholds(logits)
        decode = replace(decode, thresholds=thresholds)
    predictions = prediction_rows(split.items, decode(logits), has_several_files(split.items))

    def write() -> None:
        with (
            files.atomic(output / "predictions" / f"{name}.jsonl") as partial,
            partial.open("w", encoding="utf-8") as file,
        ):
            file.writelines(map(json_line, predictions))
        if "answer" in predictions[0]:  # as SQuAD's own script reads them
            answers = {row["id"]: row["answer"] for row in predictions}
            files.write_text(output / "predictions" / f"{name}.json", json.dumps(answers, indent=0))

    cluster.on_rank_zero(write)
    return SetPredictions(predictions, loss, thresholds)


def open_exported(
    model: Path, config: FinetuneConfig, data: Prepared, cluster: Cluster
) -> tuple[Evaluator, Thresholds]:
    """Return what runs the model in this folder, and the thresholds that it has if it is a multi-label one."""
    size = config.train.micro_batch_size
    if size == "auto":
        size = math.ceil(config.train.batch_size / cluster.size)
    run = cluster.on_every_rank(
        lambda: inference(open_model(str(model)), data.head, config.train.precision, cluster, size)
    )
    return run, cluster.on_rank_zero(lambda: stored_thresholds(open_model(str(model))))


def predict_tests(config: FinetuneConfig, data: Prepared, model: Path, cluster: Cluster) -> None:
    run, thresholds = open_exported(model, config, data, cluster)
    for name, split in data.tests.items():
        predictions = predict_set(run, split, model.parent, set_name("test", name), cluster, thresholds).rows
        if config.task in GLUE:
            which = submitted_set(name, split.items[0].origin.file) if config.task == "mnli" else name
            file, text = submission(GLUE[config.task], which, predictions)
            cluster.on_rank_zero(functools.partial(files.write_text, model.parent / "submission" / file, text))
