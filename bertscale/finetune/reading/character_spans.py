"""Entities as annotation tools export them: where each starts and ends among the characters of a text."""

from itertools import pairwise
from typing import Any

from bertscale.finetune.reading.label_names import label_name
from bertscale.finetune.settings import TaskSettings
from bertscale.finetune.tags import Entity
from bertscale.readers.records import Record, fault

_FORMS = 'With running text, its label should be a list of spans such as [0, 4, "PER"], or of objects with those three'


def read_spans(record: Record, task: TaskSettings) -> list[Entity]:
    """Return a record's entities in order, each without the white space at its ends."""
    text = record.text("text")
    entities = sorted({_entity(span, text, record, task) for span in record.cells["label"]}, key=_position)
    for first, second in pairwise(entities):
        if second.start < first.end:
            both = f"{text[first.start : first.end][:40]!r} and {text[second.start : second.end][:40]!r}"
            raise fault(record.place, f"its entities {both} overlap, and a token can have only one tag. Keep one")
    return entities


def _entity(span: Any, text: str, record: Record, task: TaskSettings) -> Entity:
    start, end, label = _parts(span, record.place)
    covered = text[start:end]
    if not 0 <= start < end <= len(text) or not covered.strip():
        raise fault(record.place, f"its span from {start} to {end} holds no word of its {len(text):,} characters")
    quoted = span.get("text") if isinstance(span, dict) else None
    if isinstance(quoted, str) and quoted.strip() != covered.strip():
        raise fault(record.place, f"its entity {quoted[:40]!r} is not at offset {start}, which has {covered[:40]!r}")
    start += len(covered) - len(covered.lstrip())
    return Entity(label_name(label, record, task), start, start + len(covered.strip()))


def _position(entity: Entity) -> tuple[int, int]:
    return entity.start, entity.end


def _parts(span: Any, place: str) -> tuple[int, int, Any]:
    match span:
        case (
            [int(start), int(end), label]
            | {"start": int(start), "end": int(end), "label": label}
            | {"start": int(start), "end": int(end), "labels": [label]}
            | {"start_offset": int(start), "end_offset": int(end), "label": label}
        ):
            return start, end, label
    raise fault(place, f"it has {str(span)[:60]} for an entity. {_FORMS}: start, end and label")
