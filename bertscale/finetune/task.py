"""What the kinds of task have in common: their settings, and the functions that each one's file defines."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from bertscale.config.finetune import TextConfig
from bertscale.finetune.examples import Example
from bertscale.model.heads import Head
from bertscale.readers.records import Column
from bertscale.readers.source import Source
from bertscale.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

Prediction = dict[str, Any]
STORED = "bertscale_task"  # the key in a fine-tuned model's config.json that tells `predict` how it was trained


@dataclass(frozen=True)
class TaskSettings:
    name: str
    text_field: str | None
    pair_field: str | None
    label_field: str | None
    max_length: int
    stride: int
    max_answer_length: int
    null_threshold: float | None  # None: always answer
    has_pairs: bool | None = None  # None: as the file has it
    also_text: str | None = None  # the columns that a model was trained on, which need not be there
    also_pair: str | None = None

    def column(self, role: str, usual: Sequence[str], required: bool = True) -> Column:
        """The column that the user named for "text", "pair" or "label", or else one with a usual name."""
        named, also = getattr(self, f"{role}_field"), getattr(self, f"also_{role}", None)
        names = [named] if named else [also, *usual] if also else usual
        return Column(names, f"{role}_field", required or bool(named), bool(named))


def make_task(name: str, config: TextConfig, positions: int, label_field: str | None = None) -> TaskSettings:
    """For a model that takes `positions` tokens."""
    max_length = min(config.max_length or positions, positions)
    if max_length < (config.max_length or 0):
        logger.warning(f"max_length={config.max_length} is more than the model takes, so it is lowered to {positions}.")
    stride = config.stride or max_length // 3
    fields = config.text_field, config.pair_field, label_field
    return TaskSettings(name, *fields, max_length, stride, config.max_answer_length, config.null_threshold)


@dataclass(frozen=True)
class Item:
    """What one prediction is made for: a text or a pair, a sentence to tag, a question."""

    place: str
    id: str | int | None
    text: str  # items with the same text are held out together


@dataclass(frozen=True)
class Encoded:
    examples: list[Example]  # one or more for each item
    decode: Callable[[np.ndarray], list[Prediction]]  # from all their logits, in order, to a prediction for each item
    counts: Counter[str]  # of the items that lost something, by one of `LOSSES`


LOSSES = {
    "truncated": "were cut short to fit. Raise max_length= to keep more of them",
    "empty": "have an empty text",
    "truncated_question": "have a question that was cut short",
    "answer_in_no_window": "have an answer that no window holds whole. Raise max_length= or lower stride=",
}


def warn_of_losses(counts: Counter[str], total: int, what: str) -> None:
    for reason, count in (+counts).items():
        logger.warning(f"{count:,} of the {total:,} records of {what} {LOSSES[reason]}.")


class Kind(Protocol):
    """sequences.py, entities.py and answers.py. Each has its own subclass of `Item`."""

    def read(self, source: Source, task: TaskSettings, labelled: bool) -> Iterator[Any]: ...

    def labels(self, items: Sequence[Any], task: TaskSettings) -> tuple[str, ...]:
        """Those of a new head."""

    def encode(self, items: Sequence[Any], task: TaskSettings, head: Head, tokenizer: Tokenizer) -> Encoded: ...

    def score(self, items: Sequence[Any], predictions: Sequence[Prediction], task: TaskSettings) -> dict[str, float]:
        """On a scale of 100."""
