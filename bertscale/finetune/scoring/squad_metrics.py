"""Exact match and F1, as SQuAD's official scripts compute them (Rajpurkar et al., 2016, 2018)."""

import re
import string
from collections import Counter
from collections.abc import Sequence

import numpy as np
import regex

from bertscale.finetune.kind import Prediction
from bertscale.finetune.reading.squad import Question
from bertscale.finetune.settings import TaskSettings
from bertscale.text.scripts import UNSPACED_CHARACTER

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_UNSPACED = regex.compile(UNSPACED_CHARACTER)


def score_answers(items: Sequence[Question], predictions: Sequence[Prediction], task: TaskSettings) -> dict[str, float]:
    may_have_none = task.name == "squad2"
    scores = _score_each([prediction["answer"] for prediction in predictions], items, may_have_none)
    if not may_have_none:
        return _means(scores)
    is_answerable = np.array([bool(item.answers) for item in items])
    return {
        **_means(scores),
        **_means(scores[is_answerable], "has_answer_"),
        **_means(scores[~is_answerable], "no_answer_"),
        **_at_best_threshold(items, predictions),
    }


def _means(scores: np.ndarray, prefix: str = "") -> dict[str, float]:
    if len(scores) == 0:
        return {}
    exact_match, f1 = scores.mean(0).tolist()
    return {f"{prefix}exact_match": exact_match, f"{prefix}f1": f1}


def _at_best_threshold(items: Sequence[Question], predictions: Sequence[Prediction]) -> dict[str, float]:
    """Try every null threshold. Raising it past a question's margin turns its "none" into its best span."""
    best_spans = [prediction.get("best_span") or prediction["answer"] for prediction in predictions]
    with_span = _score_each(best_spans, items, may_have_none=True)
    with_none = _score_each([""] * len(items), items, may_have_none=True)
    margins, margin_index = np.unique([prediction["null_margin"] for prediction in predictions], return_inverse=True)
    thresholds = np.r_[margins[0] - 1, (margins[:-1] + margins[1:]) / 2, margins[-1] + 1]
    gains = np.zeros((len(thresholds), 2))
    np.add.at(gains, margin_index + 1, with_span - with_none)
    means = (with_none.sum(0) + gains.cumsum(0)) / len(items)  # [thresholds, 2]
    best_exact_match, best_f1 = means.max(0).tolist()
    threshold = float(thresholds[means[:, 1].argmax()])
    return {"best_exact_match": best_exact_match, "best_f1": best_f1, "best_null_threshold": threshold}


def _score_each(answers: Sequence[str], items: Sequence[Question], may_have_none: bool) -> np.ndarray:
    """Return an array of shape [questions, 2], with exact match and F1."""
    return np.array([_score(answer, item, may_have_none) for answer, item in zip(answers, items, strict=True)])


def _score(answer: str, item: Question, may_have_none: bool) -> tuple[float, float]:
    """Return exact match and F1, each against the gold answer that suits it best."""
    split = _normalized_characters if _UNSPACED.search(item.question) else _normalized_words
    predicted = split(answer)
    golds = [split(text) for _, text in item.answers]
    if may_have_none:
        golds = [gold for gold in golds if gold] or [[]]
        if not predicted:
            return (100.0, 100.0) if golds == [[]] else (0.0, 0.0)
    exact_match = 100.0 if predicted in golds else 0.0
    return exact_match, 100 * max(_f1(predicted, gold) for gold in golds)


def _f1(predicted: list[str], gold: list[str]) -> float:
    shared = (Counter(predicted) & Counter(gold)).total()
    return 2 * shared / max(len(predicted) + len(gold), 1)


def _normalized_words(answer: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", answer.lower().translate(_NO_PUNCTUATION)).split()


def _normalized_characters(answer: str) -> list[str]:
    """In a script without spaces each character counts as a word, as MLQA counts Chinese (Lewis et al., 2020)."""
    unpunctuated = regex.sub(r"\p{P}", "", answer.lower().translate(_NO_PUNCTUATION))
    return _UNSPACED.sub(r" \g<0> ", unpunctuated).split()
