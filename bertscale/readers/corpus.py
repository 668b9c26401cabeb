"""The documents of a corpus, whatever its files look like, in pieces that workers can read side by side."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import pyarrow as pa

from bertscale.config.corpus import ReadConfig
from bertscale.errors import UserError
from bertscale.readers import plain, tables, wiki
from bertscale.readers.detect import refusal
from bertscale.readers.json_records import json_items, parse_json
from bertscale.readers.source import (
    BadFile,
    BadRecord,
    Source,
    StartsRecord,
    align,
    group_lines,
    lines_before,
    read_lines,
)

# Workers share a file that has no places to start at by each scanning all of it and taking every n-th record.
# Scanning costs about a twentieth of tokenizing, so this many is worth it.
_MAX_SCANS = 8
_EXAMPLE_FAULTS = 3


@dataclass(frozen=True)
class Document:
    text: str  # a paragraph a line, with no blank lines
    key: bytes  # 16 bytes that depend on the text alone


@dataclass(frozen=True)
class FilePart:
    """One of `parts` shares of a file's records."""

    source: Source
    part: int = 0
    parts: int = 1


@dataclass
class Tally:
    """What became of the records that were read."""

    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    damaged_files: int = 0
    faults: list[str] = field(default_factory=list)  # the first few that were skipped

    def note(self, fault: str) -> None:
        self.faults = [*self.faults, fault][:_EXAMPLE_FAULTS]


def text_bytes(source: Source) -> int:
    """A rough guess, for making tasks of even size."""
    return source.file.size * (3 if source.compression else 2 if source.format == "parquet" else 1)


def split(source: Source, piece_bytes: int, scan_bytes: int) -> list[FilePart]:
    """Pieces of about `piece_bytes`, or of `scan_bytes` where each of them must scan the whole file."""
    parts = math.ceil(text_bytes(source) / piece_bytes)
    if source.format == "parquet":
        parts = min(parts, source.row_groups * _MAX_SCANS)
    elif not _is_seekable(source):
        parts = min(round(text_bytes(source) / max(piece_bytes, scan_bytes)), _MAX_SCANS)
    return [FilePart(source, part, max(parts, 1)) for part in range(max(parts, 1))]


def read_documents(pieces: Sequence[FilePart], config: ReadConfig, tally: Tally) -> Iterator[Document]:
    for piece in pieces:
        try:
            yield from _read_piece(piece, config, tally)
        except BadFile as fault:
            if config.on_bad_record == "stop":
                raise refusal(piece.source.file.location, fault) from fault
            if piece.part == 0 or piece.source.format == "parquet":  # the other parts of a scan meet the same fault
                tally.damaged_files += 1
                tally.note(f"{piece.source.file.location} {fault}")


def _read_piece(piece: FilePart, config: ReadConfig, tally: Tally) -> Iterator[Document]:
    source, span = piece.source, None
    if piece.parts > 1 and _is_seekable(source) and (starts_record := _starts_record(source)):
        start, end = (source.file.size * part // piece.parts for part in (piece.part, piece.part + 1))
        span = align(source, start, end, starts_record)
    for line, record in _records(piece, span, config.max_record_bytes):
        tally.read += 1
        try:
            text = _text_of(record, source, config.max_record_bytes)
            document = None if text is None else _document(text)
        except (BadRecord, UnicodeError) as fault:
            reason = str(fault)
            if isinstance(fault, UnicodeError):
                reason = (
                    f"this is not valid {source.encoding.removesuffix('-sig')}. For another encoding, set encoding="
                )
                if isinstance(fault, UnicodeEncodeError) and fault.object is record:
                    line += record.count("\n", 0, fault.start)
            if span and (config.on_bad_record == "stop" or len(tally.faults) < _EXAMPLE_FAULTS):
                line += lines_before(source, span[0])
            place = f"{source.file.location}, {'row' if source.format in ('parquet', 'arrow') else 'line'} {line}"
            if config.on_bad_record == "stop":
                raise UserError(
                    f"{place}: {reason}. To count bad records and go on, set on_bad_record=skip."
                ) from fault
            tally.dropped["bad_record"] += 1
            tally.note(f"{place}: {reason}")
            continue
        if document and document.text:
            yield document
        else:
            tally.dropped["empty" if document else "not_an_article"] += 1


def _starts_record(source: Source) -> StartsRecord | None:
    markup = {"jsonl": plain.STARTS_DOCUMENT["lines"], "wikiextractor": wiki.starts_doc, "mediawiki": wiki.starts_page}
    return markup.get(source.format) or plain.STARTS_DOCUMENT.get(source.layout or "")


def _is_seekable(source: Source) -> bool:
    """Whether a reader can start in the middle of the file and find the next record."""
    is_plain_utf8 = not source.compression and source.encoding == "utf-8-sig"
    return is_plain_utf8 and source.layout != "file" and _starts_record(source) is not None


def _records(piece: FilePart, span: tuple[int, int] | None, limit: int) -> Iterator[tuple[int, Any]]:
    """The piece's records with their lines or rows, as little parsed as can be."""
    source = piece.source
    records: Iterator[tuple[int, Any]]
    if source.format == "unreadable":
        raise BadFile(source.fault)
    if source.format == "parquet":
        return tables.parquet_cells(source, piece.part, piece.parts)
    if source.format == "arrow":
        records = tables.arrow_cells(source)
    elif source.format in ("csv", "tsv"):
        records = tables.csv_cells(source, limit)
    elif source.format == "json":
        records = json_items(source, limit)
    else:
        records = (item for item in _text_records(source, span, limit) if item[1] and not item[1].isspace())
    return records if span else islice(records, piece.part, None, piece.parts)


def _text_records(source: Source, span: tuple[int, int] | None, limit: int) -> Iterator[tuple[int, str]]:
    lines, starts_record = read_lines(source, limit, span), _starts_record(source)
    if starts_record is None:
        return plain.chapters(lines, limit)
    if source.format == "mediawiki":
        pages = group_lines(wiki.break_before_pages(lines), starts_record, limit)
        return (page for page in pages if starts_record("", page[1]))  # what comes before them describes the site
    return group_lines(lines, starts_record, limit)


def _text_of(record: Any, source: Source, limit: int) -> str | None:
    if isinstance(record, BadRecord):
        raise record
    if isinstance(record, pa.Scalar):
        record = record.as_py()
        record = record.decode() if isinstance(record, bytes) else record
    if isinstance(record, str) and (len(record) > limit or len(record.encode()) > limit):
        raise BadRecord(f"this record is larger than max_record_mb={limit / 2**20:.4g}")
    if source.format == "mediawiki":
        return wiki.article_text(record)
    if source.format == "wikiextractor":
        return wiki.doc_text(record)
    if source.format in ("json", "jsonl"):
        record = parse_json(record)
        if isinstance(record, dict):
            keys = tables.matching_columns(list(record), source.column)
            if len(keys) != 1:
                raise BadRecord(f"it has no field '{source.column or 'text'}', only: {', '.join(list(record)[:30])}")
            record = record[keys[0]]
    if not isinstance(record, str | None):
        raise BadRecord(f"it holds a value of type {type(record).__name__} where text should be")
    return plain.plain_text(record or "", source.layout)


def _document(text: str) -> Document:
    """White space at the ends of lines differs between formats, and means nothing, so it is no part of a document."""
    text = "\n".join(filter(None, map(str.strip, text.lstrip("\ufeff").replace("\r", "\n").split("\n"))))
    return Document(text, hashlib.sha256(text.encode()).digest()[:16])
