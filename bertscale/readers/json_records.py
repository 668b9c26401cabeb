"""JSON: a value a line, or values in an array of any size."""

import json
import re
from collections.abc import Iterator
from typing import Any

from bertscale.readers.source import BadFile, BadRecord, Source, open_text

MAX_DEPTH = 100
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"
_CHUNK_CHARS = 1 << 18
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_DECODER = json.JSONDecoder(strict=False)  # a raw tab inside a string is a slip with one meaning


def parse_json(record: str) -> Any:
    try:
        value = _DECODER.decode(record.lstrip("\ufeff"))
    except RecursionError as error:
        raise BadRecord(_TOO_DEEP) from error
    except ValueError as error:
        raise BadRecord(f"this is not valid JSON ({str(error).partition(': line')[0]})") from error
    level = [value]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not isinstance(value, dict | list) or not (level := [c for c in children if isinstance(c, dict | list)]):
            return value
    raise BadRecord(_TOO_DEEP)


def json_items(source: Source, limit: int) -> Iterator[tuple[int, str]]:
    """The line and the JSON text of each item of an array, or of each value where they simply follow each other."""
    with open_text(source) as text:
        buffer, position, line, in_array, ended = "", 0, 1, False, False
        while True:
            start = _BETWEEN_VALUES.match(buffer, position).end()  # type: ignore[union-attr]
            line, position = line + buffer.count("\n", position, start), start
            if buffer[start : start + 1] == ("]" if in_array else "["):
                in_array, position = not in_array, start + 1
                continue
            try:
                end, fault = _DECODER.raw_decode(buffer, start)[1], None
            except RecursionError as error:
                raise BadFile(f"has a bad record at line {line}: {_TOO_DEEP}") from error
            except ValueError as error:
                end, fault = len(buffer), error
            if end < len(buffer) or (ended and not fault):
                yield line, buffer[start:end]
                line, position = line + buffer.count("\n", start, end), end
            elif ended and start == len(buffer) and not in_array:
                return
            elif ended or len(buffer) - start > limit:
                line += buffer.count("\n", start, getattr(fault, "pos", start))
                size = "is cut short" if ended else "has a record larger than max_record_mb"
                raise BadFile(f"{size}, or is not valid JSON, at line {line}")
            else:  # the value may go on: doubling keeps the cost of trying again linear
                more = text.read(max(_CHUNK_CHARS, min(len(buffer) - start, limit // 4)))
                buffer, position, ended = buffer[start:] + more, 0, not more
