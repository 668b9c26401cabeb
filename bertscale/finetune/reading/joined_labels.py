"""Asking about a label that seems to be several, whatever joins them."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from bertscale.finetune.reading.label_sets import NO_DELIMITER, as_typed, written_list
from bertscale.finetune.sequences import TextItem
from bertscale.readers.records import fault

_USUAL_DELIMITERS = (",", ";", "|")
_WORD_JOINERS = (" ", "-", "_", ".")  # as in "not happy", whose words may be labels too
_MAX_LABEL_CHARS = 200  # of one that is searched for a delimiter
_MAX_DELIMITER_CHARS = 8


def refuse_lists_as_classes(items: Sequence[TextItem]) -> None:
    """Refuse the items of a classification if their labels look like lists of labels."""
    places = {item.label: item.place for item in reversed(items)}
    classes = list(dict.fromkeys(item.label for item in items))
    written_lists = ((label, ",") for label in classes if written_list(label) is not None)
    if joined := next(written_lists, None) or _find_joined(classes, must_be_lists=False):
        label, delimiter = joined
        setting = "" if delimiter == "," else f" label_delimiter={as_typed(delimiter)}"
        raise fault(
            places[label],
            f"its label {label[:60]!r} looks like a list of labels. For several labels a text, set task=multilabel"
            f"{setting}. If these {len(classes):,} really are classes, set label_delimiter={NO_DELIMITER}",
        )


def refuse_other_delimiter(items: Sequence[TextItem]) -> None:
    """Refuse the items of a multi-label task if something other than a comma seems to join their labels."""
    places = {label: item.place for item in reversed(items) for label in item.label}
    labels = list(dict.fromkeys(label for item in items for label in item.label))
    if joined := _find_joined(labels, must_be_lists=all(len(item.label) < 2 for item in items), without=","):
        label, delimiter = joined
        raise fault(
            places[label],
            f"its label {label[:60]!r} looks like several. If it is, set label_delimiter={as_typed(delimiter)}. "
            "If it is one label, set label_delimiter=','",
        )


def _find_joined(labels: Sequence[str], must_be_lists: bool, without: str = "") -> tuple[str, str] | None:
    """Return a label that seems to be several, and the delimiter.

    Its parts must be labels themselves or, between usual delimiters, recur in other labels. `must_be_lists` says that
    no text has several labels in a task that is about that, and then less is enough.
    """
    whole = set(labels)
    for delimiter in _candidates(labels, must_be_lists):
        if delimiter == without or (delimiter in _WORD_JOINERS and not must_be_lists):
            continue
        parts = {label: {part.strip() for part in label.split(delimiter)} - {""} for label in labels}
        counts = Counter(part for its_parts in parts.values() for part in its_parts)
        recurring = {part for part, count in counts.items() if count > 1}
        for label, its_parts in parts.items():
            if delimiter in _WORD_JOINERS:
                is_joined = its_parts <= whole or (delimiter != " " and its_parts <= recurring)
            elif must_be_lists:
                is_joined = not its_parts.isdisjoint(recurring)
            else:
                is_joined = its_parts <= (recurring if delimiter in _USUAL_DELIMITERS else whole)
            if is_joined and len(its_parts) > 1:
                return label, delimiter
    return None


def _candidates(labels: Sequence[str], must_be_lists: bool) -> list[str]:
    """List what may part labels, the likeliest first: what stands between two whole ones, and any punctuation."""
    between = Counter(_between_labels(labels) if must_be_lists else ())
    marks = Counter(mark for label in labels for mark in re.findall(r"[^\w\s]+|[_\n\t]", label))
    found = [mark for counts in (between, marks) for mark, _ in counts.most_common(20)]
    return list(dict.fromkeys([*_USUAL_DELIMITERS, *found, " "]))


def _between_labels(labels: Sequence[str]) -> Iterator[str]:
    whole = set(labels)
    for label in labels:
        cuts = range(1, min(len(label), _MAX_LABEL_CHARS))
        for end in (cut for cut in cuts if label[:cut] in whole):
            for start in range(end + 1, min(end + _MAX_DELIMITER_CHARS + 1, len(label))):
                gap = label[end:start]
                if label[start:] in whole and not (gap.isascii() and gap.isalnum()):
                    yield "\n" if "\n" in gap else gap if gap.strip().isalnum() else gap.strip() or gap[0]
