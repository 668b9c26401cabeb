"""Choosing the field that holds a corpus's text in JSON, Parquet and Arrow, where fields may be nested."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from bertscale.config.corpus import ReadConfig
from bertscale.errors import UserError
from bertscale.readers import arrow
from bertscale.readers.columns import choose_text_column, column_number, listed, text_columns
from bertscale.readers.formats import Sample
from bertscale.readers.json_records import json_items, parse_json
from bertscale.readers.lines import read_lines
from bertscale.readers.nested import EACH, field_paths, records_at, split_path
from bertscale.readers.source import BadRecord, Source

_JSON_RECORDS_TRIED = 100


def arrow_text_field(source: Source, text_field: str | None) -> str:
    names, kinds = arrow.read_schema(source)
    return _choose(source.file.location, names, kinds, text_field)


def json_text_field(sample: Sample, config: ReadConfig) -> str | None:
    location = sample.source.file.location
    names: dict[str, None] = {}  # in the order in which they were met
    kinds: dict[str, type] = {}
    objects = 0
    for value in _first_objects(sample.source, config):
        if config.text_field and split_path(config.text_field)[0]:
            _require_records(location, value, config.text_field)
            return config.text_field
        objects += 1
        names |= dict.fromkeys(value)
        kinds |= field_paths(value)
        if any(kinds[path] is str for path in text_columns(list(kinds), config.text_field) if path in value):
            return _choose(location, list(names), kinds, config.text_field)
    if not kinds:
        return config.text_field
    if not config.text_field and "id" in names and names.keys() & {"attributes", "quality_signals"}:
        raise UserError(
            f"{location} holds facts about documents, as Dolma's attributes/ and RedPajama's quality_signals/ do, and "
            "no text. Name the folder documents/ beside it as input=. If it does hold text, set text_field=."
        )
    if objects == 1 and sample.text.lstrip().startswith("{"):
        _refuse_wrapped_table(location, value, config)
    return _choose(location, list(names), kinds, config.text_field)


def _first_objects(source: Source, config: ReadConfig) -> Iterator[dict[str, Any]]:
    limit = config.max_record_bytes
    items = json_items(source, limit) if source.format == "json" else read_lines(source, limit)
    records = (record for _, record in items if not record.isspace())
    for record in islice(records, _JSON_RECORDS_TRIED):
        if len(record) > limit and config.on_bad_record == "stop":
            return
        try:
            value = parse_json(record)
        except BadRecord:
            continue  # the reader reports it, with its line
        if value and isinstance(value, dict):
            yield value


def _choose(location: str, names: Sequence[str], kinds: Mapping[str, type], text_field: str | None) -> str:
    """Choose among the paths in `kinds`. `names` are the outermost fields, which a number counts."""
    number = column_number(text_field)
    if number and number <= len(names) and text_field not in names:
        text_field = names[number - 1]
    outermost = set(names)
    # A schema can rule out text in an inner field, and a few records of JSON cannot.
    inner = {path for path, kind in kinds.items() if path not in outermost and kind is not object}
    parents = {path.rpartition(".")[0] for path in inner}  # one may be null in another record
    paths = [path for path in kinds if path not in parents or kinds[path] is str]
    paths += Counter(names) - Counter(outermost)  # a name that two columns have is asked about
    may_hold_text = [path for path in paths if kinds.get(path) in (str, list, dict) or path in inner]
    # A list or an inner field is never taken just for being the only one: it may as well hold tokens or tags.
    is_plain = all(kinds.get(path) is str and path in outermost for path in may_hold_text)
    return choose_text_column(location, paths, may_hold_text if is_plain else [], text_field)


def _require_records(location: str, value: dict[str, Any], text_field: str) -> None:
    try:
        records_at(value, split_path(text_field)[0] or "")
    except BadRecord as error:
        paths = list(field_paths(value, is_whole_file=True))
        raise UserError(f"{location} has no field '{text_field}'. It has: {listed(paths)}.") from error


def _refuse_wrapped_table(location: str, value: dict[str, Any], config: ReadConfig) -> None:
    """A list in a file's only object may hold the documents of a corpus, or the paragraphs of one."""
    kinds = field_paths(value, is_whole_file=True)
    in_tables = [path for path, kind in kinds.items() if EACH in path.split(".") and kind in (str, list)]
    if not in_tables or config.text_field in kinds or config.layout == "file":
        return
    raise UserError(
        f"{location} is one JSON object, which may wrap a table. For a document from each item, set text_field= to "
        f"one of: {listed(in_tables)}. For one document from the file, set layout=file, and text_field= to one of: "
        f"{listed(list(field_paths(value))[:10])}."
    )
