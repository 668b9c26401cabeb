"""Files of minimal pairs: a good sentence and a bad one in each record, as in BLiMP."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from bertscale.config.evaluation import MinimalPairsConfig
from bertscale.errors import UserError
from bertscale.readers.columns import Column
from bertscale.readers.formats import read_sample
from bertscale.readers.inputs import InputFile, find_inputs
from bertscale.readers.records import read_records, refusing_bad_file

_COLUMN_NAMES = {
    "good": ("sentence_good", "good_sentence", "good", "grammatical"),
    "bad": ("sentence_bad", "bad_sentence", "bad", "ungrammatical"),
}


class MinimalPair(NamedTuple):
    good: str
    bad: str
    file: str  # a short name, which no other file has
    place: str


def read_minimal_pairs(config: MinimalPairsConfig) -> list[MinimalPair]:
    """Return all the pairs, or a sample of `config.limit` that does not depend on the order of a file's records."""
    files = find_inputs(config.data or [])
    by_file = [_read_file(file, name, config) for file, name in zip(files, _short_names(files), strict=True)]
    return _sample(by_file, config.limit)


def _read_file(file: InputFile, name: str, config: MinimalPairsConfig) -> list[MinimalPair]:
    columns = {"good": _column("good", config.good_field), "bad": _column("bad", config.bad_field)}
    with refusing_bad_file(file):
        records = read_records(read_sample(file, config.format, config.encoding), columns)
        pairs = [
            MinimalPair(_one_line(record.text("good")), _one_line(record.text("bad")), name, record.place)
            for record in records
        ]
    if not pairs:
        raise UserError(f"{file.location} holds no minimal pairs.")
    return pairs


def _column(role: str, field: str | None) -> Column:
    names = [field] if field else _COLUMN_NAMES[role]
    return Column(names, setting=f"minimal_pairs.{role}_field", is_named_by_user=bool(field))


def _one_line(text: str) -> str:
    return " ".join(text.strip().splitlines())


def _short_names(files: Sequence[InputFile]) -> list[str]:
    """Name each file by its path below the folder that holds them all, without its suffixes if that is enough."""
    paths = [PurePosixPath("/", file.location) for file in files]
    folder = os.path.commonpath([path.parent for path in paths])
    relative = [path.relative_to(folder) for path in paths]
    bare = [str(path.parent / path.name.partition(".")[0]) for path in relative]
    return bare if len(set(bare)) == len(bare) else [str(path) for path in relative]


def _sample(by_file: Sequence[list[MinimalPair]], limit: int | None) -> list[MinimalPair]:
    """Take the same share of each file, so that the sample's accuracy estimates that of all the pairs."""
    depths = [(rank / len(pairs), pair) for pairs in by_file for rank, pair in enumerate(sorted(pairs, key=_digest))]
    depths.sort(key=lambda entry: entry[0])
    return [pair for _, pair in depths[:limit]]


def _digest(pair: MinimalPair) -> bytes:
    return hashlib.sha256(f"{pair.good}\n{pair.bad}".encode()).digest()
