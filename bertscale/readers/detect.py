"""Telling what each input file is, from its first bytes."""

import codecs
import json
import logging
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any

from bertscale.config.corpus import ReadConfig
from bertscale.errors import UserError
from bertscale.readers import plain, tables
from bertscale.readers.inputs import InputFile
from bertscale.readers.json_records import json_items, parse_json
from bertscale.readers.source import BadFile, BadRecord, Source, compression_of, open_bytes, read_lines

log = logging.getLogger(__name__)

_SAMPLE_BYTES = 1 << 18
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x1a]")
_MAGIC = {b"PAR1": "parquet", b"ARRO": "arrow", b"\xff\xff\xff\xff": "arrow"}


def detect(files: Sequence[InputFile], config: ReadConfig) -> list[Source]:
    """Recognise every file, and say what was found. This fails before any long work does."""
    with ThreadPoolExecutor(16) as pool:  # for the latency of object stores
        found = list(pool.map(lambda file: _detect_or_skip(file, config), files))
    undecided = [shape for source, shape in found if shape and not source.layout]
    layout = plain.common_layout(undecided) if undecided else None
    sources = [replace(source, layout=source.layout or layout) if shape else source for source, shape in found]
    example = {str(source): source.file.location for source in reversed(sources)}
    for kind, count in Counter(map(str, sources)).items():
        log.info("%s%s: %s", example[kind], f" and {count - 1:,} more" * (count > 1), kind)
    return sources


def refusal(location: str, fault: object) -> UserError:
    return UserError(f"{location} {fault}. Replace or remove it, or set on_bad_record=skip to go on without it.")


def _detect_or_skip(file: InputFile, config: ReadConfig) -> tuple[Source, plain.LayoutClues | None]:
    try:
        return _detect(file, config)
    except BadFile as fault:
        if config.on_bad_record == "stop":
            raise refusal(file.location, fault) from fault
        return Source(file, "unreadable", fault=str(fault)), None


def _detect(file: InputFile, config: ReadConfig) -> tuple[Source, plain.LayoutClues | None]:
    source = Source(file, config.format, compression_of(file))
    with open_bytes(source) as stream:
        head = stream.read(_SAMPLE_BYTES)
    kind: str | None = _MAGIC.get(head[:4], config.format)
    if kind in ("parquet", "arrow") and b"\0" in head:
        if source.compression and not head.startswith(b"\xff"):
            raise BadFile(f"is a {kind} file inside {source.compression}, which must be unpacked first")
        return tables.find_arrow_column(replace(source, format=kind), config.text_field), None
    if kind in ("parquet", "arrow") and config.format != "auto":
        raise BadFile(f"is not in format={config.format}")

    source, sample = _decode(source, head, config.encoding)
    if not sample.strip():
        return replace(source, format="text", layout="lines"), None
    is_whole = len(head) < _SAMPLE_BYTES
    if not is_whole and "\n" in sample.strip():
        sample = sample.rstrip().rpartition("\n")[0]
    suffix = re.sub(r"\.(gz|bz2|xz|zstd?)$", "", file.location.lower()).rpartition(".")[2]
    kind = _markup(sample, suffix) if config.format == "auto" else config.format
    if kind in ("json", "jsonl"):
        return _with_json_column(replace(source, format=kind), config), None
    if kind in ("wikiextractor", "mediawiki"):
        return replace(source, format=kind), None
    if kind != "text":
        guess = replace(source, delimiter="\t" if "tsv" in (kind, suffix) else ",")
        if table := tables.find_header(guess, sample, config.text_field, bool({kind, suffix} & {"csv", "tsv"})):
            return table, None
    if config.layout != "auto":
        return replace(source, format="text", layout=config.layout), None
    shape = plain.shape_of(file, re.sub("[\ud800-\udfff]", "?", sample), is_whole)
    return replace(source, format="text", layout=shape.layout), shape


def _decode(source: Source, head: bytes, encoding: str) -> tuple[Source, str]:
    encoding = codecs.lookup(json.detect_encoding(head) if encoding == "auto" else encoding).name
    encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    try:
        sample = codecs.getincrementaldecoder(encoding)("surrogateescape").decode(head)
    except UnicodeError:
        sample = "\0"
    if len(_CONTROL.findall(sample[:20_000])) > len(sample[:20_000]) / 100:
        raise BadFile("is a binary file, or is text whose encoding= must be set. An archive must be unpacked first")
    return replace(source, encoding=encoding), sample.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _markup(sample: str, suffix: str) -> str | None:
    text = sample.lstrip()
    lines = [line.strip() for line in text.split("\n", 20)[:20] if line.strip()]
    if re.match(r'\[\s*(\{\s*["}]|"|\]\s*$)', text) or (suffix == "json" and text.startswith("[")):
        return "json"
    if re.match(r'\{\s*"', text):
        is_one_a_line = len(lines) == 1 or lines[0].endswith("}") or lines[1].startswith("{")
        return "jsonl" if is_one_a_line and lines[0] != "{" else "json"
    if suffix in ("jsonl", "ndjson", "json") or sum(line.startswith('{"') for line in lines) > len(lines) / 2:
        return "jsonl"
    if re.match(r"<doc[ >]", text):
        return "wikiextractor"
    if re.match(r"(<\?xml.*?>\s*)?<mediawiki\b", text):
        return "mediawiki"
    if re.match(r"<\?xml|<!doctype html|<html|%PDF-|version https://git-lfs", text, re.IGNORECASE):
        raise BadFile(f"starts with {text[:23]!r}, so it is not a corpus as it stands (format=text reads it anyway)")
    return None


def _with_json_column(source: Source, config: ReadConfig) -> Source:
    limit = config.max_record_bytes
    records = json_items(source, limit) if source.format == "json" else read_lines(source, limit)
    seen: dict[str, Any] = {}
    for _, record in islice((item for item in records if not item[1].isspace()), 100):
        if len(record) > limit and config.on_bad_record == "stop":
            break
        with suppress(BadRecord):  # the reader reports it, with its line
            value = parse_json(record)
            seen |= {key: type(cell) for key, cell in value.items()} if isinstance(value, dict) else {}
        if tables.matching_columns(list(seen), config.text_field):
            break
    if not seen:
        return replace(source, column=config.text_field)
    textual = [key for key, kind in seen.items() if kind in (str, list, dict)]
    return replace(source, column=tables.choose_column(source, list(seen), textual, config.text_field))
