"""Finding near-duplicates in tables of bands, a range of band hashes at a time.

Documents are ranked by `key_tail`. Each is compared with the first-ranked document of each of its bands, and is dropped
if the two are similar enough. So the work is linear however many near-copies a page has, no order of reading matters,
and the first-ranked of any set of near-copies stays. `key` would not do as the rank: the lowest keys are held out, so
validation would fill with the pages that have most copies.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from bertscale.readers.corpus import Document
from bertscale.text import minhash

_SKETCH = pa.binary(32)
_BANDS = pa.schema({"key": pa.uint64(), "document": pa.uint64(), "document_tail": pa.uint64(), "sketch": _SKETCH})
_MATCHES = pa.schema({"key": pa.uint64(), "key_tail": pa.uint64(), "similarity": pa.float32()})


def band_table(documents: Sequence[Document], tokenized: pa.Table, threshold: float) -> pa.Table:
    """Return a row for each band of each document in `tokenized` that has a word. Its key is the band's hash."""
    text_of = {int.from_bytes(document.key[:8]): document.paragraphs for document in documents}
    ngrams = minhash.shingles([text_of[key] for key in tokenized["key"].to_pylist()])
    has_words = np.diff(ngrams.offsets) > 0
    signatures = minhash.signatures(ngrams)[has_words]
    sketches = np.repeat(minhash.sketches(signatures), minhash.NUM_BANDS, axis=0)  # (rows, 32)
    columns = {
        "key": minhash.band_hashes(signatures, threshold).ravel(),
        "document": np.repeat(tokenized["key"].to_numpy()[has_words], minhash.NUM_BANDS),
        "document_tail": np.repeat(tokenized["key_tail"].to_numpy()[has_words], minhash.NUM_BANDS),
        "sketch": pa.Array.from_buffers(_SKETCH, len(sketches), [None, pa.py_buffer(sketches)]),
    }
    return pa.table(columns, _BANDS)


def find_leaders(bands: Iterable[pa.Table], rows_at_once: int) -> pa.Table:
    """Return the row of each band's first-ranked document, in the order of the bands' hashes."""
    rank = [("document_tail", "ascending"), ("document", "ascending")]
    return _first_of_each(bands, _BANDS, ["key"], rank, rows_at_once)


def find_matches(bands: pa.Table, leaders: pa.Table, threshold: float) -> pa.Table:
    """Return the keys of the documents that are at least `threshold` similar to the leader of one of these bands."""
    leaders = leaders.take(np.searchsorted(leaders["key"].to_numpy(), bands["key"].to_numpy()))
    keys = bands["document"].to_numpy()
    tails = bands["document_tail"].to_numpy()
    is_another = (keys != leaders["document"].to_numpy()) | (tails != leaders["document_tail"].to_numpy())
    similarity = minhash.similarity(_sketches(bands), _sketches(leaders))
    is_match = is_another & (similarity >= minhash.least_estimate(threshold))
    return pa.table([keys[is_match], tails[is_match], similarity[is_match]], schema=_MATCHES)


class NearDuplicates:
    """The documents to drop from a range of keys, with the highest similarity that each has to a leader."""

    def __init__(self, matches: Iterable[pa.Table], rows_at_once: int) -> None:
        highest_first = [("similarity", "descending")]
        distinct = _first_of_each(matches, _MATCHES, ["key", "key_tail"], highest_first, rows_at_once)
        self.keys = _whole_keys(distinct)  # ascending
        self.similarity = distinct["similarity"].to_numpy()

    def find(self, documents: pa.Table) -> np.ndarray:
        """Return where each tokenized document is in `keys`, or -1 if it is to be kept."""
        keys = _whole_keys(documents)
        first = np.searchsorted(self.keys, keys)
        return np.where(np.searchsorted(self.keys, keys, "right") > first, first, -1)


def _first_of_each(
    tables: Iterable[pa.Table], schema: pa.Schema, identity: list[str], order: list[tuple[str, str]], rows_at_once: int
) -> pa.Table:
    """Of the rows that are equal in `identity`, keep the first in `order`. Memory follows the rows that are kept."""
    firsts = schema.empty_table()
    for batch in _batches(tables, rows_at_once):
        rows = pa.concat_tables([firsts, *batch]).combine_chunks()
        rows = rows.sort_by([(name, "ascending") for name in identity] + order)
        is_first = np.zeros(len(rows), bool)
        is_first[0] = True
        for name in identity:
            is_first[1:] |= np.diff(rows[name].to_numpy()) != 0
        firsts = rows.filter(is_first)
    return firsts


def _batches(tables: Iterable[pa.Table], rows_at_once: int) -> Iterator[list[pa.Table]]:
    batch = []
    rows = 0
    for table in tables:
        batch.append(table)
        rows += len(table)
        if rows >= rows_at_once:
            yield batch
            batch = []
            rows = 0
    if rows:
        yield batch


def _whole_keys(table: pa.Table) -> np.ndarray:
    """Join `key` and `key_tail` into 16 bytes, which sort as the two columns do."""
    halves = np.stack([table["key"].to_numpy(), table["key_tail"].to_numpy()], axis=1)
    return halves.astype(">u8").view("V16").ravel()


def _sketches(bands: pa.Table) -> np.ndarray:
    column = bands["sketch"].combine_chunks()
    rows = np.frombuffer(column.buffers()[1], np.uint8, (column.offset + len(column)) * _SKETCH.byte_width)
    return rows.reshape(-1, _SKETCH.byte_width)[column.offset :]
