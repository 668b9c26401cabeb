"""Multi-label classification: any number of labels for a text or a pair, each with a probability of its own."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from bertscale.errors import UserError
from bertscale.finetune.kind import Encoded, Prediction
from bertscale.finetune.reading.label_names import Skipped, check_for_unlabelled, declared_labels
from bertscale.finetune.reading.label_sets import flag_columns, labels_of, refuse_other_delimiter
from bertscale.finetune.scoring.review import Outcomes, class_scores, confusion, mistake, texts_of, worst
from bertscale.finetune.scoring.thresholds import USUAL_THRESHOLD, decision
from bertscale.finetune.sequences import TextItem, encode_texts, read_texts, typed_text
from bertscale.finetune.settings import TaskSettings
from bertscale.finetune.tasks.classification import check_spelling, in_order, label_id
from bertscale.model.config import HeadKind
from bertscale.model.heads import Head
from bertscale.monitor.review import Review
from bertscale.readers.formats import Sample
from bertscale.readers.records import Record
from bertscale.text.tokenizer import Tokenizer

HEAD: HeadKind = "sequence"


def read(sample: Sample, task: TaskSettings, labelled: bool) -> Iterator[TextItem | Skipped]:
    usual_names = [name for name in ("labels", "label", "target", "class") if name not in task.label_names]
    return read_texts(sample, task, labelled, usual_names, _read_labels, flag_columns(task))


def _read_labels(record: Record, task: TaskSettings) -> tuple[str, ...]:
    return in_order(labels_of(record, task))


def typed_item(text: str, pair: str | None, task: TaskSettings, init: str) -> TextItem:
    return typed_text(text, pair, task, init)


def labels(items: Sequence[TextItem], task: TaskSettings) -> tuple[str, ...]:
    if len(items) > 1 and len({item.label for item in items}) == 1:
        raise UserError(f"Every text has the labels {list(items[0].label)}, so there is nothing to tell apart.")
    if declared := declared_labels(items, task):
        return declared
    first_uses: dict[str, TextItem] = {}
    for item in items:
        for label in item.label:
            if label not in first_uses:
                first_uses[label] = replace(item, label=label)
    check_spelling(list(first_uses.values()))
    check_for_unlabelled(list(first_uses.values()), list(first_uses))
    if task.label_delimiter is None:
        refuse_other_delimiter({label: item.place for label, item in first_uses.items()})
    return in_order(first_uses)


def encode(items: Sequence[TextItem], task: TaskSettings, head: Head, tokenizer: Tokenizer) -> Encoded:
    label_ids = {name: number for number, name in enumerate(head.labels)}

    @functools.cache  # texts with the same labels share a row
    def flags(ids: frozenset[int]) -> tuple[bool, ...]:
        return tuple(number in ids for number in range(len(head.labels)))

    id_sets = (frozenset(label_id(label, item.place, label_ids) for label in item.label or ()) for item in items)
    examples, counts = encode_texts(items, list(map(flags, id_sets)), task, head, tokenizer)
    threshold = task.threshold or USUAL_THRESHOLD

    def prediction(item: TextItem, probabilities: list[float]) -> Prediction:
        scores = dict(zip(head.labels, probabilities, strict=True))
        return item.shown() | decision(scores, threshold) | {"scores": scores}

    def decode(logits: np.ndarray) -> list[Prediction]:
        probabilities = torch.from_numpy(logits).sigmoid().tolist()
        return [prediction(item, row) for item, row in zip(items, probabilities, strict=True)]

    return Encoded(examples, decode, counts)


def score(items: Sequence[TextItem], predictions: Sequence[Prediction], task: TaskSettings) -> dict[str, float]:
    """A label that is neither in the gold nor predicted has an F1 of 0, and counts in the macro average."""
    names = list(predictions[0]["scores"])
    gold = np.array([[name in item.label for name in names] for item in items])  # [texts, labels]
    given = np.array([[name in prediction["labels"] for name in names] for prediction in predictions])
    num_right = (gold & given).sum(0)
    num_gold_and_given = gold.sum(0) + given.sum(0)
    return {
        "micro_f1": 100 * float(2 * num_right.sum() / max(num_gold_and_given.sum(), 1)),
        "macro_f1": 100 * float(np.mean(2 * num_right / np.maximum(num_gold_and_given, 1))),
        "exact_match": 100 * float((gold == given).all(1).mean()),
        "threshold": predictions[0]["threshold"],
    }


def gold(item: TextItem) -> list[str]:
    return list(item.label)


def review(items: Sequence[TextItem], predictions: Sequence[Prediction], task: TaskSettings, head: Head) -> Review:
    """Nothing says which wrong label took a missed one's place, so the matrix counts every such pair."""
    outcomes = Outcomes()
    pairs = Outcomes()
    mistakes = []
    for item, prediction in zip(items, predictions, strict=True):
        given = prediction["labels"]
        right = [(label, label) for label in item.label if label in given]
        missed = [label for label in item.label if label not in given]
        added = [label for label in given if label not in item.label]
        outcomes.update([*right, *product(missed, [None]), *product([None], added)])
        pairs.update(right)
        if missed or added:
            pairs.update(product(missed or [None], added or [None]))
            scores = prediction["scores"]
            confidence = max([scores[label] for label in added] + [1 - scores[label] for label in missed])
            mistakes.append(mistake(item, texts_of(item), list(item.label), given, confidence))
    return Review("labels", worst(mistakes), class_scores(head.labels, outcomes), confusion(pairs))
