"""SQuAD's files, nested as they were published or flat as on the Hugging Face Hub."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bertscale.finetune.kind import Item
from bertscale.finetune.settings import TaskSettings
from bertscale.readers.formats import Sample
from bertscale.readers.records import Record, Row, fault, read_records

_LEVELS = ("qas", "paragraphs", "data")  # of the nested form, from the innermost
_MAX_OFFSET_DIGITS = 18


@dataclass(frozen=True)
class Question(Item):
    """A question about a passage, which is its `text`."""

    question: str
    answers: list[tuple[int, str]]  # each one's offset and text; the first is trained on


def read_questions(sample: Sample, task: TaskSettings, labelled: bool) -> Iterator[Question]:
    columns = {
        "question": task.text_column(("question", "text")),
        "context": task.pair_column(("context", "pair")),
    }
    if labelled:
        columns["answers"] = task.label_column(("answers",))
    for record in read_records(sample, columns, unnest=_unnest):
        answers = _answers(record, task) if labelled else []
        context = record.text("context")
        yield Question(record.place, record.id, context, record.text("question"), answers, origin=record.origin)


def _unnest(row: Row) -> Iterator[Row]:
    """Yield a flat row for each question that `row` holds."""
    place, value = row
    levels = [level for level in _LEVELS if level in value] if isinstance(value, dict) else []
    if not levels:
        yield row
        return
    level = levels[0]
    if not isinstance(value[level], list):
        raise fault(place, f"its {level!r} should be a list")
    for number, child in enumerate(value[level]):
        child_place = f"{place}, {level}[{number}]"
        if level == "qas" and isinstance(child, dict):
            yield _flat_question(child, value, child_place)
        else:
            yield from _unnest((child_place, child))


def _flat_question(question: dict[str, Any], paragraph: dict[str, Any], place: str) -> Row:
    cells = {"context": paragraph["context"]} if "context" in paragraph else {}
    cells |= question
    if question.get("is_impossible") is True:
        cells["answers"] = []
    if "id" in question:
        place += f" (id {question['id']})"
    return place, cells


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
    is_offset = digits.isdecimal() and len(digits) <= _MAX_OFFSET_DIGITS
    if not is_offset or not isinstance(text, str) or not text.strip():
        raise fault(place, "an answer needs a text that is not empty, and an answer_start of 0 or more")
    start = int(digits)
    at_offset = context[start : start + len(text)]
    if at_offset != text:
        elsewhere = f". It is at {context.find(text)}" if text in context else ""
        raise fault(place, f"the answer {text!r} is not at offset {start}, which has {at_offset!r}{elsewhere}")
    return start, text
