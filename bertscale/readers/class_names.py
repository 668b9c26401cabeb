"""The names of numbered labels, which Hugging Face `datasets` stores in the schema of a Parquet or Arrow file."""

import json
from collections.abc import Iterator
from typing import Any

from bertscale.readers import arrow
from bertscale.readers.source import BadFile, Source


def read_class_names(source: Source) -> dict[str, tuple[str, ...]]:
    """Return the names for each column, or inner field, that holds a `ClassLabel` or a list of them."""
    if source.format not in ("parquet", "arrow"):
        return {}
    try:
        described = json.loads(arrow.read_metadata(source).get(b"huggingface", b"{}"))
        features = described.get("info", {}).get("features") or {}
        return dict(found for column, feature in features.items() for found in _class_labels(column, feature))
    except (ValueError, AttributeError, TypeError, RecursionError) as error:
        raise BadFile(f"has `huggingface` metadata that cannot be read ({error})") from error


def _class_labels(path: str, feature: Any) -> Iterator[tuple[str, tuple[str, ...]]]:
    if isinstance(feature, list):  # as `datasets` wrote a list before version 4
        for inner in feature:
            yield from _class_labels(path, inner)
    elif feature.get("_type") == "ClassLabel":
        yield path, tuple(map(str, feature.get("names") or ()))
    elif feature.get("_type") in ("Sequence", "List", "LargeList"):
        yield from _class_labels(path, feature.get("feature", {}))
    elif not isinstance(feature.get("_type"), str):
        for name, inner in feature.items():
            if isinstance(inner, dict | list):
                yield from _class_labels(f"{path}.{name}", inner)
