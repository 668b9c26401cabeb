"""Fields inside fields, in JSON, Parquet and Arrow.

A path names one, as `article.body` does. A list on the way is part of one record. A `*` on the way makes each item of
a list or an object a record of its own, as in `data.*.text`.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from bertscale.readers.source import BadRecord

EACH = "*"
_ITEMS_TRIED = 100


def field_paths(value: Any, is_whole_file: bool = False) -> dict[str, type]:
    """Return the path and the type of each value that holds no further fields.

    The first list in a value that is a whole file is taken for a table, as is an object whose keys are row numbers.
    """
    return {".".join(steps): kind for steps, kind in _leaves(value, is_whole_file)}


def _leaves(value: Any, may_be_table: bool) -> Iterator[tuple[tuple[str, ...], type]]:
    is_numbered = isinstance(value, dict) and all(map(str.isdecimal, value))
    if value and may_be_table and (is_numbered or isinstance(value, list)):
        for item in islice(_items(value), _ITEMS_TRIED):
            yield from (((EACH, *steps), kind) for steps, kind in _leaves(item, False))
    elif value and isinstance(value, dict):
        for name, child in value.items():
            yield from (((name, *steps), kind) for steps, kind in _leaves(child, may_be_table))
    elif value and isinstance(value, list):
        for item in value[:_ITEMS_TRIED]:
            yield from ((steps, kind if steps else list) for steps, kind in _leaves(item, False))
    else:
        yield (), type(value)


def split_path(path: str | None) -> tuple[str | None, str | None]:
    """Return the path up to its last `*`, which leads to the records, and the path within each. Either may be None."""
    steps = (path or "").split(".")
    if EACH not in steps:
        return None, path
    end = len(steps) - steps[::-1].index(EACH)
    return ".".join(steps[:end]), ".".join(steps[end:]) or None


def records_at(value: Any, path: str) -> list[Any]:
    """Return the records to which a path that ends in `*` leads."""
    values = [value]
    for step in path.split("."):
        if step == EACH and all(isinstance(parent, dict | list) for parent in values):
            values = [item for parent in values for item in _items(parent)]
        elif all(isinstance(parent, dict) and step in parent for parent in values):
            values = [parent[step] for parent in values]
        else:
            raise BadRecord(f"it has no field {path!r}")
    return values


def first_step(path: str, names: Mapping[str, Any] | list[str]) -> str | None:
    """Return the name with which a path starts. A name may itself hold dots, and the longest goes first."""
    while path and path not in names:
        path = path.rpartition(".")[0]
    return path or None


def value_at(value: Any, path: str) -> Any:
    """Follow a path, or raise KeyError. Through a list, it gives a list of what the items have there."""
    if value is None or not path:
        return value
    if isinstance(value, list):
        return [value_at(item, path) for item in value if _has_field(item, path)]
    name = first_step(path, value) if isinstance(value, dict) else None
    if name is None:
        raise KeyError(path)
    return value_at(value[name], path[len(name) + 1 :])


def joined_paragraphs(value: Any) -> Any:
    """Make one text of a list of paragraphs. An inner list, such as a paragraph's sentences, becomes one line."""
    if not isinstance(value, list):
        return value
    return "\n".join(" ".join(_strings(item)) for item in value)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value
    elif value is not None:
        raise BadRecord(f"it holds a list of values of type {type(value).__name__} where text should be")


def _has_field(item: Any, path: str) -> bool:
    """An item that is no object counts as having it, so that following the path fails rather than drops the item."""
    return not isinstance(item, dict) or first_step(path, item) is not None


def _items(container: dict[str, Any] | list[Any]) -> Iterator[Any]:
    return iter(container.values() if isinstance(container, dict) else container)
