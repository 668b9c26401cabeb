"""Entities from tags in IOB1, IOB2, BIOES, BMES or BILOU, and tags from entities."""

from collections.abc import Container, Sequence
from typing import NamedTuple

from bertscale.readers.conll import TAG

UNTYPED = "entity"  # the type of what a bare B and I mark


class Entity(NamedTuple):
    label: str
    start: int  # in words, or in the characters of running text
    end: int  # one past the last


def entities_of(tags: Sequence[str]) -> list[Entity]:
    """Read tags as `conlleval` does, in any scheme: an I- that continues nothing starts an entity."""
    entities: list[Entity] = []
    open_label = None
    are_only_prefixes = set(tags) <= {"O", "B", "I", "M", "E", "S"}
    for index, tag in enumerate(tags):
        full_tag = tag
        if not TAG.fullmatch(tag):
            full_tag = f"{tag}-{UNTYPED}" if are_only_prefixes else f"I-{tag}"
        prefix, _, label = full_tag.partition("-")
        if prefix in "IMEL" and label == open_label:
            entities[-1] = entities[-1]._replace(end=index + 1)
        elif prefix != "O":
            entities.append(Entity(label, index, index + 1))
        open_label = label if prefix in "BIM" else None
    return entities


def tags_of(entities: Sequence[Entity], length: int, known: Container[str] = ()) -> list[str]:
    """Write tags in IOB2, but use those for a middle, a last or a sole word where they are among `known`."""
    tags = ["O"] * length
    for label, start, end in entities:
        inside = f"M-{label}" if f"M-{label}" in known else f"I-{label}"
        tags[start:end] = [f"B-{label}", *[inside] * (end - start - 1)]
        closing_prefixes = "SU" if end - start == 1 else "EL"
        for prefix in closing_prefixes:
            if f"{prefix}-{label}" in known:
                tags[end - 1] = f"{prefix}-{label}"
                break
    return tags
