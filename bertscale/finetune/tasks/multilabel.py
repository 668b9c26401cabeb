"""Multi-label classification: any number of labels for a text or a pair, each with a probability of its own."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from bertscale.errors import UserError
from bertscale.finetune.kind import Encoded, Prediction
from bertscale.finetune.reading.joined_labels import refuse_other_delimiter
from bertscale.finetune.reading.label_names import Skipped, check_for_unlabelled, check_spelling, declared_labels
from bertscale.finetune.reading.label_sets import find_form, flag_columns, labels_of
from bertscale.finetune.scoring.review import Outcomes, class_scores, confusion, mistake, texts_of, worst
from bertscale.finetune.scoring.thresholds import Thresholds, choose_thresholds
from bertscale.finetune.sequences import (
    LabelScores,
    TextItem,
    encode_texts,
    preview,
    text_items,
    text_records,
    typed_text,
)
from bertscale.finetune.settings import TaskSettings
from bertscale.finetune.tasks.classification import in_order, label_id
from bertscale.model.config import HeadKind
from bertscale.model.heads import Head
from bertscale.monitor.review import Confusion, Mistake, Review
from bertscale.readers.formats import Sample
from bertscale.text.tokenizer import Tokenizer

HEAD: HeadKind = "sequence"
_MAX_CONFUSED_WITH = 64  # for each label; a thousand labels would otherwise make a million pairs


def read(sample: Sample, task: TaskSettings, labelled: bool) -> Iterator[TextItem | Skipped]:
    usual_names = [name for name in ("labels", "label", "target", "class") if name not in task.label_names]
    records = text_records(sample, task, labelled, usual_names, flag_columns(task))
    if not labelled:
        return text_items(records, task, None)
    form = find_form(preview(sample, task, usual_names, flag_columns(task)), task)
    return text_items(records, task, lambda record, task: in_order(labels_of(record, form, task)))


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
    check_spelling((label, item.place) for label, item in first_uses.items())
    check_for_unlabelled(list(first_uses.values()), list(first_uses))
    if task.label_delimiter is None and not task.is_resumed:
        refuse_other_delimiter(items)
    return in_order(first_uses)


@dataclass(frozen=True)
class Decoder:
    """It turns the logits of some items into their predictions, at thresholds that it can also choose."""

    items: Sequence[TextItem]
    label_ids: dict[str, int]
    thresholds: Thresholds

    def best_thresholds(self, logits: np.ndarray) -> Thresholds:
        gold = _flags([item.label for item in self.items], self.label_ids)
        return choose_thresholds(list(self.label_ids), gold, _sigmoid(logits))

    def __call__(self, logits: np.ndarray) -> list[Prediction]:
        names = np.array(list(self.label_ids), object)
        thresholds = self.thresholds.of(list(names))
        shared = np.float64(self.thresholds.shared)

        def prediction(item: TextItem, probabilities: np.ndarray) -> Prediction:
            is_given = probabilities >= thresholds
            likeliest_first = np.argsort(-probabilities[is_given], kind="stable")
            found = {"labels": names[is_given][likeliest_first].tolist(), "threshold": self.thresholds.shared}
            if overruled := names[is_given != (probabilities >= shared)].tolist():
                found["label_thresholds"] = {label: self.thresholds.by_label[label] for label in overruled}
            return item.shown() | found | {"scores": LabelScores(self.label_ids, probabilities)}

        return [prediction(item, row) for item, row in zip(self.items, _sigmoid(logits), strict=True)]


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return torch.from_numpy(logits).sigmoid().numpy()


def _flags(label_lists: Sequence[Iterable[str]], label_ids: Mapping[str, int]) -> np.ndarray:
    """Return an array of shape [texts, labels]."""
    flags = np.zeros((len(label_lists), len(label_ids)), bool)
    for row, its_labels in zip(flags, label_lists, strict=True):
        row[[label_ids[label] for label in its_labels]] = True
    return flags


def encode(items: Sequence[TextItem], task: TaskSettings, head: Head, tokenizer: Tokenizer) -> Encoded:
    label_ids = {name: number for number, name in enumerate(head.labels)}
    targets = np.zeros((len(items), len(label_ids)), bool)
    for row, item in zip(targets, items, strict=True):
        row[[label_id(label, item.place, label_ids) for label in item.label or ()]] = True
    examples, counts = encode_texts(items, list(targets), task, head, tokenizer)
    return Encoded(examples, Decoder(items, label_ids, task.thresholds or Thresholds()), counts)


def score(items: Sequence[TextItem], predictions: Sequence[Prediction], task: TaskSettings) -> dict[str, float]:
    """A label that is neither in the gold nor predicted has an F1 of 0, and counts in the macro average."""
    names = dict.fromkeys([*predictions[0]["scores"], *(label for item in items for label in item.label)])
    label_ids = {name: number for number, name in enumerate(names)}  # a test set may have labels that the model lacks
    gold = _flags([item.label for item in items], label_ids)
    given = _flags([prediction["labels"] for prediction in predictions], label_ids)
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
    label_ids = {name: number for number, name in enumerate(head.labels)}
    gold = _flags([item.label for item in items], label_ids)
    given = _flags([prediction["labels"] for prediction in predictions], label_ids)
    right, missed, added = gold & given, gold & ~given, given & ~gold
    outcomes = Outcomes()
    for label, *counts in zip(head.labels, *(flags.sum(0).tolist() for flags in (right, missed, added)), strict=True):
        outcomes[label, label], outcomes[label, None], outcomes[None, label] = counts

    def mistake_in(row: int) -> Mistake:
        item, prediction = items[row], predictions[row]
        probabilities = prediction["scores"].probabilities
        confidence = np.r_[probabilities[added[row]], 1 - probabilities[missed[row]]].max()
        return mistake(item, texts_of(item), list(item.label), prediction["labels"], float(confidence))

    mistakes = map(mistake_in, np.flatnonzero((gold != given).any(1)).tolist())
    pairs = _confusion(head.labels, right, missed, added)
    return Review("labels", worst(mistakes), class_scores(head.labels, outcomes), pairs)


def _confusion(labels: Sequence[str], right: np.ndarray, missed: np.ndarray, added: np.ndarray) -> list[Confusion]:
    """Nothing says which wrong label took a missed one's place, so the matrix counts every such pair."""
    missed, added = (np.c_[flags, ~flags.any(1)] for flags in (missed, added))  # the last column is "none"
    names = [*labels, None]
    pairs = Outcomes({(label, label): count for label, count in zip(labels, right.sum(0).tolist(), strict=True)})
    for number, label in enumerate(names):
        counts = added[missed[:, number]].sum(0)
        counts[number] = 0
        for other in np.argsort(-counts, kind="stable")[:_MAX_CONFUSED_WITH]:
            pairs[label, names[other]] += int(counts[other])
    return confusion(+pairs)
