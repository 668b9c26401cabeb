"""Settling how each file of a corpus is read: its format, and its text column or layout."""

import logging
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import islice

from bertscale.config.corpus import ReadConfig
from bertscale.errors import UserError
from bertscale.readers import arrow
from bertscale.readers.columns import choose_text_column, text_columns
from bertscale.readers.formats import Sample, read_sample
from bertscale.readers.header import find_header
from bertscale.readers.inputs import InputFile
from bertscale.readers.json_records import json_items, parse_json
from bertscale.readers.layout import LayoutClues, common_layout, layout_clues
from bertscale.readers.lines import read_lines
from bertscale.readers.source import BadFile, BadRecord, Source
from bertscale.readers.tables import choose_dialect, split_header

log = logging.getLogger(__name__)

_FILES_AT_ONCE = 16  # for the latency of object stores
_JSON_RECORDS_TRIED = 100


def detect(files: Sequence[InputFile], config: ReadConfig) -> list[Source]:
    """Recognise every file, and log what was found. This fails before any long work does."""
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        found = list(pool.map(lambda file: _detect_or_skip(file, config), files))
    undecided = [clues for _, clues in found if clues and not clues.layout]
    shared_layout = common_layout(undecided) if undecided else None
    sources = [replace(source, layout=clues.layout or shared_layout) if clues else source for source, clues in found]
    _log_formats(sources)
    return sources


def refusal(location: str, fault: BadFile) -> UserError:
    return UserError(f"{location} {fault}. Replace or remove it, or set on_bad_record=skip to go on without it.")


def _log_formats(sources: Sequence[Source]) -> None:
    first_location = {str(source): source.file.location for source in reversed(sources)}
    for description, count in Counter(map(str, sources)).items():
        others = f" and {count - 1:,} more" if count > 1 else ""
        log.info("%s%s: %s", first_location[description], others, description)


def _detect_or_skip(file: InputFile, config: ReadConfig) -> tuple[Source, LayoutClues | None]:
    """Return the source, and for plain text whose layout is still open, what the file shows of it."""
    try:
        sample = read_sample(file, config.format, config.encoding)
        source = _detect(sample, config)
    except BadFile as fault:
        if config.on_bad_record == "stop":
            raise refusal(file.location, fault) from fault
        return Source(file, "unreadable", fault=str(fault)), None
    if source.format == "text" and not source.layout:
        return source, layout_clues(sample)
    return source, None


def _detect(sample: Sample, config: ReadConfig) -> Source:
    source = sample.source
    if source.format in ("parquet", "arrow"):
        return _with_arrow_column(source, config.text_field)
    if source.format in ("json", "jsonl"):
        return _with_json_column(source, config)
    if source.format in ("wikiextractor", "mediawiki"):
        return source
    if not sample.text.strip():
        return replace(source, layout="lines")
    table = None if source.format == "text" else _as_table(sample, config.text_field)
    return table or replace(source, format="text", layout=None if config.layout == "auto" else config.layout)


def _as_table(sample: Sample, text_field: str | None) -> Source | None:
    header = find_header(sample, lambda names: text_columns(names, text_field))
    if header is None:
        return None
    source = choose_dialect(header.source, header.line, lambda: header.body, sample.is_whole)
    names = split_header(header.line, source.delimiter)
    return replace(source, column=choose_text_column(source.file.location, names, [], text_field))


def _with_arrow_column(source: Source, text_field: str | None) -> Source:
    names, with_strings = arrow.read_schema(source)
    if source.format == "parquet":
        source = replace(source, row_groups=max(arrow.num_row_groups(source), 1))
    return replace(source, column=choose_text_column(source.file.location, names, with_strings, text_field))


def _with_json_column(source: Source, config: ReadConfig) -> Source:
    limit = config.max_record_bytes
    items = json_items(source, limit) if source.format == "json" else read_lines(source, limit)
    records = (record for _, record in items if not record.isspace())
    field_types: dict[str, type] = {}
    for record in islice(records, _JSON_RECORDS_TRIED):
        if len(record) > limit and config.on_bad_record == "stop":
            break
        try:
            value = parse_json(record)
        except BadRecord:
            continue  # the reader reports it, with its line
        if isinstance(value, dict):
            field_types |= {name: type(cell) for name, cell in value.items()}
        if text_columns(list(field_types), config.text_field):
            break
    if not field_types:
        return replace(source, column=config.text_field)
    with_strings = [name for name, field_type in field_types.items() if field_type in (str, list, dict)]
    column = choose_text_column(source.file.location, list(field_types), with_strings, config.text_field)
    return replace(source, column=column)
