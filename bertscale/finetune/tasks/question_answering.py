"""Extractive question answering: the answer is a span of a passage, which the model sees through sliding windows."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bertscale.errors import UserError
from bertscale.finetune.examples import framed, softmax, tokenize, windows
from bertscale.finetune.kind import Encoded, Prediction
from bertscale.finetune.reading.squad import Question, read_questions
from bertscale.finetune.scoring.review import MAX_MISTAKES, excerpt, marked_excerpt, mistake
from bertscale.finetune.scoring.squad_metrics import score_answers
from bertscale.finetune.settings import TaskSettings
from bertscale.finetune.token_spans import Pieces, tokenize_in_pieces
from bertscale.model.config import HeadKind
from bertscale.model.heads import Head
from bertscale.monitor.review import Mistake, Review
from bertscale.readers.formats import Sample
from bertscale.text.tokenizer import Tokenizer

HEAD: HeadKind = "span"
_MAX_QUESTION_LENGTH = 64  # as in the paper's code; never more than half a window


class _Window(NamedTuple):
    length: int  # of the whole example
    passage_start: int  # the position at which the passage starts in it
    first_token: int  # of the passage's, the first that it holds


class Span(NamedTuple):
    logit_sum: float  # of its start's and its end's logit
    first: int  # token
    last: int


def read(sample: Sample, task: TaskSettings, labelled: bool) -> Iterator[Question]:
    return read_questions(sample, task, labelled)


def typed_item(text: str, pair: str | None, task: TaskSettings, init: str) -> Question:
    if not pair:
        raise UserError(f"init={init} takes two texts. Give the passage that holds the answer as pair=.")
    return Question("text=", None, text=pair, question=text, answers=[])


def labels(items: Sequence[Question], task: TaskSettings) -> tuple[str, ...]:
    return ()


def encode(items: Sequence[Question], task: TaskSettings, head: Head, tokenizer: Tokenizer) -> Encoded:
    """A window that does not hold the whole answer is taught to point at [CLS]."""
    frame = tokenizer.frame
    passages = _tokenize_passages(items, tokenizer)
    questions = tokenize(tokenizer, [item.question.strip() for item in items])
    room = task.max_length - frame.num_special(is_pair=True)
    max_question_length = min(_MAX_QUESTION_LENGTH, room // 2)
    examples = []
    windows_by_item = []
    counts = Counter[str]()
    for item, question in zip(items, questions, strict=True):
        question_ids = question.ids[:max_question_length]
        passage_ids, pieces = passages[item.text]
        passage_start = frame.second_start(len(question_ids))
        first, last = _answer_tokens(item, pieces)
        item_windows = []
        is_answer_held = False
        for start, stop in windows(len(passage_ids), room - len(question_ids), task.stride):
            target = (0, 0)
            if start <= first <= last < stop:
                target = (first - start + passage_start, last - start + passage_start)
                is_answer_held = True
            example = framed(frame, question_ids, passage_ids[start:stop], output_positions=None, labels=(target,))
            examples.append(example)
            item_windows.append(_Window(len(example.input_ids), passage_start, start))
        windows_by_item.append(item_windows)
        counts["empty"] += not passage_ids or not question_ids
        counts["truncated_question"] += len(question_ids) < len(question)
        counts["answer_in_no_window"] += bool(item.answers) and not is_answer_held

    def decode(logits: np.ndarray) -> list[Prediction]:
        ends = np.cumsum([window.length for item_windows in windows_by_item for window in item_windows])
        logits_by_window = iter(np.split(logits, ends[:-1]))
        predictions = []
        for item, item_windows in zip(items, windows_by_item, strict=True):
            item_logits = [next(logits_by_window) for _ in item_windows]
            predictions.append(_prediction(item, passages[item.text][1], item_windows, item_logits, task))
        return predictions

    return Encoded(examples, decode, counts)


def _tokenize_passages(items: Sequence[Question], tokenizer: Tokenizer) -> dict[str, tuple[list[int], Pieces]]:
    """Return the ids and the pieces of each distinct passage, since many questions share one."""
    texts = list(dict.fromkeys(item.text for item in items))
    tokenized = tokenize_in_pieces(tokenizer, texts)
    return {text: (encoding.ids, pieces) for text, (encoding, pieces) in zip(texts, tokenized, strict=True)}


def _answer_tokens(item: Question, pieces: Pieces) -> tuple[int, int]:
    """Return the first and the last token of the first answer, or -1 for both if there is none."""
    start, text = item.answers[0] if item.answers else (0, "")
    tokens = pieces.tokens[pieces.touched_by(start, start + len(text))]
    return (int(tokens[0, 0]), int(tokens[-1, 1]) - 1) if len(tokens) else (-1, -1)


def best_span(logits: np.ndarray, max_length: int) -> Span:
    """Find the span with the greatest sum of a start's and an end's logit, given logits of shape [tokens, 2]."""
    width = min(max_length, len(logits))
    end_logits = np.r_[logits[:, 1], np.full(width - 1, -np.inf)]
    sums = logits[:, :1] + sliding_window_view(end_logits, width)  # [start, length - 1]
    first, more_tokens = divmod(int(sums.argmax()), width)
    return Span(float(sums[first, more_tokens]), first, first + more_tokens)


def _prediction(
    item: Question, pieces: Pieces, seen: list[_Window], logits: list[np.ndarray], task: TaskSettings
) -> Prediction:
    no_answer: Prediction = {"question": item.question, "answer": "", "start": None, "end": None}
    if len(pieces.tokens) == 0:
        return no_answer | {"score": 1.0, "null_margin": 0.0}
    spans = [
        best_span(rows[window.passage_start : -1], task.max_answer_length)
        for window, rows in zip(seen, logits, strict=True)
    ]
    best = max(range(len(spans)), key=lambda number: spans[number].logit_sum)
    window = seen[best]
    span = spans[best]
    start, end = pieces.characters_of(window.first_token + span.first, window.first_token + span.last + 1) or (0, 0)
    answer = item.text[start:end]

    # Most windows rightly hold no answer, so "none" counts for what the window least sure of it says.
    null_margin = min(float(rows[0].sum()) for rows in logits) - span.logit_sum
    probabilities = softmax(logits[best], axis=0)
    if task.null_threshold is not None and null_margin > task.null_threshold:
        return no_answer | {"score": float(probabilities[0].prod()), "null_margin": null_margin, "best_span": answer}
    in_passage = probabilities[window.passage_start :]
    return {
        "question": item.question,
        "answer": answer,
        "start": start,
        "end": end,
        "score": float(in_passage[span.first, 0] * in_passage[span.last, 1]),
        "null_margin": null_margin,
    }


def score(items: Sequence[Question], predictions: Sequence[Prediction], task: TaskSettings) -> dict[str, float]:
    return score_answers(items, predictions, task)


def gold(item: Question) -> list[str]:
    return list(dict.fromkeys(text for _, text in item.answers))


def review(items: Sequence[Question], predictions: Sequence[Prediction], task: TaskSettings, head: Head) -> Review:
    surest_first = sorted(zip(items, predictions, strict=True), key=lambda judged: -judged[1]["score"])
    mistakes = (_mistake(item, row) for item, row in surest_first if score([item], [row], task)["f1"] == 0)
    return Review("answer", list(islice(mistakes, MAX_MISTAKES)))


def _mistake(item: Question, prediction: Prediction) -> Mistake:
    """Show the passage around the answer that was given or, if none was, around the one that was missed."""
    answer = prediction["answer"]
    start, marked = (prediction["start"], answer) if answer else item.answers[0]
    texts = [excerpt(item.question), marked_excerpt(item.text, start, start + len(marked))]
    return mistake(item, texts, gold(item), [answer] if answer else [], prediction["score"])
