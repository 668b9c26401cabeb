"""Laying out a confusion matrix, which has to stay readable with hundreds of classes."""

from collections import Counter
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from bertscale.monitor.review import Review

MAX_CLASSES = 32


class Unnamed(Enum):
    """These rows and columns are not classes, so no class can be mistaken for them by its name."""

    OTHERS = "all others"
    NONE = "none"


Heading = str | Unnamed


class Cell(NamedTuple):
    total: int
    share: float  # of its row
    is_right: bool


@dataclass(frozen=True)
class Matrix:
    headings: list[Heading]  # of the rows, which are gold, and of the columns
    rows: list[list[Cell]]
    num_others: int  # the classes that share one row and column


def matrix(review: Review) -> Matrix:
    shown = _most_confused(review)

    def heading(label: str | None) -> Heading:
        if label is None:
            return Unnamed.NONE
        return label if label in shown else Unnamed.OTHERS

    counts = Counter[tuple[Heading, Heading]]()
    for gold, predicted, count in review.confusion:
        if gold != predicted or gold in shown:  # or one cell would add the others' right answers to their mistakes
            counts[heading(gold), heading(predicted)] += count
    used = {heading for pair in counts for heading in pair}
    headings: list[Heading] = [*shown, *(heading for heading in Unnamed if heading in used)]

    def row(gold: Heading) -> list[Cell]:
        totals = {predicted: counts[gold, predicted] for predicted in headings}
        whole = max(sum(totals.values()), 1)
        right = gold if isinstance(gold, str) else None
        return [Cell(total, total / whole, predicted == right) for predicted, total in totals.items()]

    return Matrix(headings, [row(gold) for gold in headings], len(review.per_class) - len(shown))


def _most_confused(review: Review) -> list[str]:
    """Take the classes of the commonest confusions, pair by pair, and list them in the model's order."""
    wrong = [(gold, predicted) for gold, predicted, _ in review.confusion if gold != predicted]
    ranked = [label for pair in wrong for label in pair if label is not None]
    chosen = list(dict.fromkeys([*ranked, *review.per_class]))[:MAX_CLASSES]
    return [label for label in review.per_class if label in chosen]
