"""Question answering: the answer is a span of a passage, which the model sees through sliding windows."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bertscale.finetune.examples import Example, framer, softmax, tokenize, windows
from bertscale.finetune.squad import Question, read_questions, score_answers
from bertscale.finetune.task import Encoded, Prediction, TaskSettings
from bertscale.model.heads import Head
from bertscale.text.tokenizer import Tokenizer

read, score = read_questions, score_answers
MAX_QUESTION_LENGTH = 64  # as in the paper's code; never more than half a window


class _Window(NamedTuple):
    length: int  # of the whole example
    shift: int  # where the passage starts in it
    offsets: np.ndarray  # [passage tokens, 2]: their characters


def labels(items: Sequence[Question], task: TaskSettings) -> tuple[str, ...]:
    return ()


def encode(items: Sequence[Question], task: TaskSettings, head: Head, tokenizer: Tokenizer) -> Encoded:
    """A window that does not hold the whole answer is taught to point at [CLS]."""
    frame, texts = framer(tokenizer), list(dict.fromkeys(item.text for item in items))
    passages = {
        text: (encoding.ids, np.array(encoding.offsets, np.int32).reshape(-1, 2))
        for text, encoding in zip(texts, tokenize(tokenizer, texts, offsets=True), strict=True)
    }
    examples, views, counts = [], [], Counter[str]()
    for item, encoding in zip(items, tokenize(tokenizer, [item.question.strip() for item in items]), strict=True):
        question = encoding.ids[: min(MAX_QUESTION_LENGTH, (task.max_length - 3) // 2)]
        (ids, offsets), shift = passages[item.text], len(question) + 2
        first, last = _answer_tokens(item, offsets)
        view, is_held = [], False
        for start, stop in windows(len(ids), task.max_length - shift - 1, task.stride):
            holds = start <= first <= last < stop
            span = (first - start + shift, last - start + shift) if holds else (0, 0)
            examples.append(Example(*frame(question, ids[start:stop]), read=None, labels=(span,)))
            view.append(_Window(shift + stop - start + 1, shift, offsets[start:stop]))
            is_held |= holds
        views.append(view)
        counts["empty"] += not ids or not question
        counts["truncated_question"] += len(question) < len(encoding)
        counts["answer_in_no_window"] += bool(item.answers) and not is_held

    def decode(logits: np.ndarray) -> list[Prediction]:
        rows = iter(np.split(logits, np.cumsum([window.length for view in views for window in view])[:-1]))
        return [
            _prediction(item, [(w, next(rows)) for w in view], task) for item, view in zip(items, views, strict=True)
        ]

    return Encoded(examples, decode, counts)


def _answer_tokens(item: Question, offsets: np.ndarray) -> tuple[int, int]:
    if not item.answers:
        return -1, -1
    start, text = item.answers[0]
    start, end = start + len(text) - len(text.lstrip()), start + len(text.rstrip())
    return int(offsets[:, 1].searchsorted(start, side="right")), int(offsets[:, 0].searchsorted(end)) - 1


def best_span(logits: np.ndarray, max_length: int) -> tuple[float, int, int]:
    """The greatest sum of a start's and an end's logit, and that span's first and last token."""
    width = min(max_length, len(logits))
    ends = sliding_window_view(np.r_[logits[:, 1], np.full(width - 1, -np.inf)], width)
    sums = logits[:, :1] + ends  # [start, length - 1]
    first, more = divmod(int(sums.argmax()), width)
    return float(sums[first, more]), first, first + more


def _prediction(item: Question, seen: list[tuple[_Window, np.ndarray]], task: TaskSettings) -> Prediction:
    none: Prediction = {"question": item.question, "answer": "", "start": None, "end": None}
    if not len(seen[0][0].offsets):
        return none | {"score": 1.0, "null_margin": 0.0}
    spans = [best_span(logits[window.shift : -1], task.max_answer_length) for window, logits in seen]
    best = max(range(len(seen)), key=lambda number: spans[number][0])
    (window, logits), (total, first, last) = seen[best], spans[best]
    start, end = int(window.offsets[first, 0]), int(window.offsets[last, 1])
    answer = item.text[start:end].lstrip()  # a byte-level token holds the space before it
    # Most windows rightly hold no answer, so "none" counts for what the window least sure of it says.
    margin = min(float(rows[0].sum()) for _, rows in seen) - total
    probabilities = softmax(logits, axis=0)
    if task.null_threshold is not None and margin > task.null_threshold:
        return none | {"score": float(probabilities[0].prod()), "null_margin": margin, "best_span": answer}
    likelihood = float(probabilities[window.shift + first, 0] * probabilities[window.shift + last, 1])
    return none | {"answer": answer, "start": end - len(answer), "end": end, "score": likelihood, "null_margin": margin}
