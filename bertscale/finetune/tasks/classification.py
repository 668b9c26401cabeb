"""A label or a number for a text or a pair of texts: GLUE, `classify` and `regress`."""

import logging
import math
import re
import unicodedata
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bertscale.errors import did_you_mean
from bertscale.finetune.examples import Example, framer, softmax, tokenize
from bertscale.finetune.glue import GLUE
from bertscale.finetune.task import Encoded, Item, Prediction, TaskSettings
from bertscale.model.heads import Head
from bertscale.readers.records import Column, Record, fault, read_records
from bertscale.readers.source import Source
from bertscale.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

TEXT = ("text", "sentence1", "text1", "text_a", "premise", "question1", "sentence", "content")
PAIR = ("pair", "text_pair", "sentence2", "text2", "text_b", "hypothesis", "question2")
REGRESSION = ("regress", "stsb")
_LARGE_TARGET = 20  # a head starts near 0, and Adam moves each weight by at most the rate in a step


@dataclass(frozen=True)
class Text(Item):
    pair: str | None
    label: str | float | None


def read(source: Source, task: TaskSettings, labelled: bool) -> Iterator[Text]:
    for record in read_records(source, _columns(task, labelled), GLUE[task.name].header if task.name in GLUE else ()):
        pair = record.text("pair") if "pair" in record.cells else None
        yield Text(record.place, record.id, record.text("text"), pair, _label(record, task) if labelled else None)


def _columns(task: TaskSettings, labelled: bool) -> dict[str, Column]:
    if glue := GLUE.get(task.name):
        text, pair, label = (*glue.text, "text", "text1"), (*glue.pair, "pair", "text2"), glue.label
    else:
        text, pair, label = TEXT, PAIR, ("label", "labels", "target", "score" if task.name == "regress" else "class")
    has_pairs = bool(glue.pair) if glue else task.has_pairs
    columns = {"text": task.column("text", text)}
    if task.pair_field or has_pairs or (has_pairs is None and not task.text_field):
        columns["pair"] = task.column("pair", pair, required=bool(has_pairs))
    return columns | ({"label": task.column("label", label)} if labelled else {})


def _label(record: Record, task: TaskSettings) -> str | float:
    cell, label = record.cells["label"], record.text("label").strip()
    if not label or (isinstance(cell, float) and math.isnan(cell)):
        raise fault(record.place, "its label is empty")
    if task.name in REGRESSION:
        number = _number(unicodedata.normalize("NFKC", label), record.place)
        if task.name == "stsb" and not 0 <= number <= 5:
            raise fault(record.place, f"its score is {label}, and STS-B's lie from 0 to 5")
        return number
    label = re.sub(r"^(-?\d+)\.0$", r"\1", label)  # as pandas writes whole numbers
    if task.name not in GLUE:
        return label
    names = GLUE[task.name].labels
    known = {name: name for name in names} | {str(index): name for index, name in enumerate(names)}
    if label.lower() not in known:
        hint = ". A test set, which has no labels, goes in test_file=" if label == "-1" else ""
        raise fault(record.place, f"{label!r} is not a label of {task.name}, which has {', '.join(known)}{hint}")
    return known[label.lower()]


def _number(label: str, place: str) -> float:
    if re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", label):
        raise fault(place, f"the comma in {label} may mark decimals or thousands. Write a point, or nothing")
    try:
        number = float(label.replace(",", ".").replace("−", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise fault(place, f"its label {label[:40]!r} is not a number")
    return number


def labels(items: Sequence[Text], task: TaskSettings) -> tuple[str, ...]:
    if task.name in GLUE:
        return GLUE[task.name].labels
    if task.name in REGRESSION:
        if (typical := np.median(np.abs(np.array([item.label for item in items])))) > _LARGE_TARGET:
            logger.warning(f"A new head is slow to reach labels as large as {typical:.3g}. Scale them to about 1.")
        return ("score",)
    counts = Counter(str(item.label) for item in items)
    spellings: dict[str, str] = {}
    for item in items:
        plain = unicodedata.normalize("NFKC", str(item.label)).casefold().removesuffix(".")
        if (usual := spellings.setdefault(plain, str(item.label))) != item.label:
            raise fault(item.place, f"its label is {item.label!r}, and an earlier one is {usual!r}. Spell them alike")
    if rare := [item for item in items if counts[str(item.label)] == 1]:
        logger.warning(
            f"{len(rare):,} of the {len(counts):,} labels occur only once, such as {rare[0].label!r} "
            f"({rare[0].place}). If they are measurements, use task=regress."
        )
    return tuple(sorted(counts, key=lambda label: (len(label) if label.isdecimal() else math.inf, label)))


def encode(items: Sequence[Text], task: TaskSettings, head: Head, tokenizer: Tokenizer) -> Encoded:
    frame, index = framer(tokenizer), {name: number for number, name in enumerate(head.labels)}
    examples, counts = [], Counter[str]()
    firsts = tokenize(tokenizer, [item.text for item in items])
    seconds = tokenize(tokenizer, [item.pair or "" for item in items])
    for item, first, second in zip(items, firsts, seconds, strict=True):
        a, b = fit(len(first), len(second), task.max_length - (2 if item.pair is None else 3))
        counts["truncated"] += a + b < len(first) + len(second)
        counts["empty"] += not a or (item.pair is not None and not b)
        if isinstance(item.label, str) and item.label not in index:
            known = f"{', '.join(head.labels[:30])}.{did_you_mean(item.label, index)}".removesuffix(".")
            raise fault(item.place, f"its label {item.label!r} is unknown. The model's labels are {known}")
        target = index[item.label] if isinstance(item.label, str) else item.label or 0
        ids = frame(first.ids[:a], None if item.pair is None else second.ids[:b])
        examples.append(Example(*ids, read=None if head.pools_mean else (0,), labels=(target,)))

    def decode(logits: np.ndarray) -> list[Prediction]:
        outputs = (logits if head.is_regression else softmax(logits)).tolist()
        return [_prediction(item, row, head) for item, row in zip(items, outputs, strict=True)]

    return Encoded(examples, decode, counts)


def fit(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens of each text to keep. The longer is cut first, as `tokenizers` cuts it."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)


def _prediction(item: Text, outputs: list[float], head: Head) -> Prediction:
    texts = {"text": item.text} | ({} if item.pair is None else {"pair": item.pair})
    if head.is_regression:
        return {**texts, "score": outputs[0]}
    scores = dict(zip(head.labels, outputs, strict=True))
    return {**texts, "label": max(scores, key=scores.__getitem__), "score": max(outputs), "scores": scores}


def score(items: Sequence[Text], predictions: Sequence[Prediction], task: TaskSettings) -> dict[str, float]:
    from scipy import stats  # these take a second to import, and `predict` needs neither
    from sklearn import metrics

    gold = [item.label for item in items]
    with warnings.catch_warnings(action="ignore"):  # about scores that are undefined, which come out as NaN or 0
        if task.name in REGRESSION:
            found = [prediction["score"] for prediction in predictions]
            tests = {"pearson": stats.pearsonr, "spearman": stats.spearmanr}
            return {name: 100 * float(test(gold, found)[0]) if gold[1:] else math.nan for name, test in tests.items()}
        found, glue = [prediction["label"] for prediction in predictions], GLUE.get(task.name)
        scores = {
            "accuracy": metrics.accuracy_score(gold, found),
            "f1": metrics.f1_score(gold, found, labels=glue and glue.labels[1:], average="macro"),
            "matthews": metrics.matthews_corrcoef(gold, found),
        }
    return {name: 100 * float(scores[name]) for name in (glue.metrics if glue else scores)}
