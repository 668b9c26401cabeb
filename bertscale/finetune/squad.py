"""SQuAD's files, nested as published or flat as on the Hub, and its official scores (Rajpurkar et al., 2016, 2018)."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bertscale.finetune.task import Item, Prediction, TaskSettings
from bertscale.readers.records import Record, Row, fault, read_records
from bertscale.readers.source import Source

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class Question(Item):
    """Its `text` is the passage."""

    question: str
    answers: list[tuple[int, str]]  # each one's offset and text; the first is trained on


def read_questions(source: Source, task: TaskSettings, labelled: bool) -> Iterator[Question]:
    columns = {
        "question": task.column("text", ("question", "text")),
        "context": task.column("pair", ("context", "pair")),
    }
    if labelled:
        columns["answers"] = task.column("label", ("answers",))
    for record in read_records(source, columns, unnest=_unnest):
        answers = _answers(record, task) if labelled else []
        yield Question(record.place, record.id, record.text("context"), record.text("question"), answers)


def _unnest(row: Row) -> Iterator[Row]:
    place, value = row
    if not isinstance(value, dict) or not value.keys() & {"data", "paragraphs", "qas"}:
        yield row
        return
    key = next(key for key in ("qas", "paragraphs", "data") if key in value)
    if not isinstance(value[key], list):
        raise fault(place, f"its {key!r} should be a list")
    for number, child in enumerate(value[key]):
        if key != "qas":
            yield from _unnest((f"{place}, {key}[{number}]", child))
        elif not isinstance(child, dict):
            yield f"{place}, qas[{number}]", child
        else:
            inner = f"{place}, qas[{number}]" + (f" (id {child['id']})" if "id" in child else "")
            context = {"context": value["context"]} if "context" in value else {}
            yield inner, context | child | ({"answers": []} if child.get("is_impossible") is True else {})


def _answers(record: Record, task: TaskSettings) -> list[tuple[int, str]]:
    given: Any = record.cells["answers"]
    try:
        if isinstance(given, dict):
            answers = list(zip(given["answer_start"], given["text"], strict=True))
        else:
            answers = [(answer["answer_start"], answer["text"]) for answer in given]
    except (KeyError, TypeError, ValueError) as error:
        raise fault(record.place, "each of its answers should have a text and an answer_start") from error
    if not answers and task.name != "squad2":
        raise fault(record.place, "it has no answer. For questions that may have none, use task=squad2")
    return [_answer(offset, text, record.text("context"), record.place) for offset, text in answers]


def _answer(offset: object, text: object, context: str, place: str) -> tuple[int, str]:
    digits = str(offset).removesuffix(".0")  # as pandas writes whole numbers
    if not digits.isdecimal() or not isinstance(text, str) or not text.strip():
        raise fault(place, "an answer needs a text that is not empty, and an answer_start of 0 or more")
    start = int(digits)
    if (there := context[start : start + len(text)]) != text:
        elsewhere = f". It is at {context.find(text)}" if text in context else ""
        raise fault(place, f"the answer {text!r} is not at offset {start}, which has {there!r}{elsewhere}")
    return start, text


def _words(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _compare(answer: str, item: Question, may_be_none: bool) -> tuple[float, float]:
    """Exact match and F1, each against the gold answer that suits it best."""
    found, golds = _words(answer), [_words(text) for _, text in item.answers]
    if may_be_none:
        golds = [gold for gold in golds if gold] or [[]]
        if not found:
            return (100.0, 100.0) if golds == [[]] else (0.0, 0.0)
    overlaps = [2 * (Counter(found) & Counter(gold)).total() / max(len(found) + len(gold), 1) for gold in golds]
    return 100.0 * (found in golds), 100 * max(overlaps)


def score_answers(items: Sequence[Question], predictions: Sequence[Prediction], task: TaskSettings) -> dict[str, float]:
    def compare(answers: list[str]) -> np.ndarray:  # [questions, 2]
        return np.array([_compare(a, item, task.name == "squad2") for a, item in zip(answers, items, strict=True)])

    def means(prefix: str, rows: np.ndarray) -> dict[str, float]:
        names = f"{prefix}exact_match", f"{prefix}f1"
        return dict(zip(names, rows.mean(0).tolist(), strict=True)) if len(rows) else {}

    given = compare([prediction["answer"] for prediction in predictions])
    if task.name != "squad2":
        return means("", given)
    answerable = np.array([bool(item.answers) for item in items])
    scores = means("", given) | means("has_answer_", given[answerable]) | means("no_answer_", given[~answerable])

    # What each threshold would score: raising it past a question's margin turns its "none" into its best span.
    silent = compare([""] * len(items))
    spoken = compare([prediction.get("best_span") or prediction["answer"] for prediction in predictions])
    margins, which = np.unique([prediction["null_margin"] for prediction in predictions], return_inverse=True)
    gains = np.zeros((len(margins) + 1, 2))
    np.add.at(gains, which + 1, spoken - silent)
    curve = (silent.sum(0) + gains.cumsum(0)) / len(items)
    thresholds = np.r_[margins[0] - 1, (margins[:-1] + margins[1:]) / 2, margins[-1] + 1]
    best_exact_match, best_f1 = curve.max(0).tolist()
    threshold = float(thresholds[curve[:, 1].argmax()])
    return scores | {"best_exact_match": best_exact_match, "best_f1": best_f1, "best_null_threshold": threshold}
