"""Spills are scratch files of tokenized documents. They are sorted by key, so a range of keys can be read alone."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from bertscale import storage
from bertscale.errors import UserError

NUM_KEYS = 1 << 64
BY_KEY = [("key", "ascending"), ("key_tail", "ascending")]
_BATCH_TOKENS = 32_000


def write_spills(tables: Iterable[pa.Table], prefix: str, spill_tokens: int) -> list[str]:
    """Write `tables` to as many files as it takes to hold only about `spill_tokens` at a time."""
    written: list[str] = []
    held: list[pa.Table] = []

    def flush() -> None:
        written.append(f"{prefix}-{len(written)}.arrow")
        table = pa.concat_tables(held).combine_chunks()
        held.clear()
        table = table.sort_by(BY_KEY)
        storage.write_bytes(written[-1], _serialize(table))

    tokens = 0
    for table in filter(len, tables):
        held.append(table)
        tokens += column_sum(table, "tokens")
        if tokens >= spill_tokens:
            flush()
            tokens = 0
    if held:
        flush()
    return written


def column_sum(table: pa.Table, column: str) -> int:
    return int(table[column].to_numpy().sum())


def _serialize(table: pa.Table) -> pa.Buffer:
    """Lay the table out in small record batches, and list the first key of each in the schema's metadata."""
    rows = max(1, len(table) * _BATCH_TOKENS // column_sum(table, "tokens"))
    first_keys = ",".join(map(str, table["key"].to_numpy()[::rows].tolist()))
    sink = pa.BufferOutputStream()
    with pa.ipc.new_file(sink, table.schema.with_metadata({"first_keys": first_keys})) as writer:
        writer.write_table(table, max_chunksize=rows)
    return sink.getvalue()


def read_range(spills: Sequence[str], low: int, high: int) -> Iterator[pa.Table]:
    """Yield the documents with `low <= key < high`, as one table for each spill that has any."""

    def read(spill: str) -> pa.Table:
        try:
            with storage.open_file(spill) as file:
                reader = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False))
                first_keys = reader.schema.metadata[b"first_keys"].split(b",")
                start = max(bisect_left(first_keys, low, key=int) - 1, 0)
                end = bisect_left(first_keys, high, key=int)
                batches = [reader.get_batch(index) for index in range(start, end)]
        except (FileNotFoundError, pa.ArrowInvalid) as error:
            remedy = "Every worker must see the same scratch folder. If they do, delete it and run the command again."
            raise UserError(f"The scratch file {spill} is missing or damaged. {remedy}") from error
        table = pa.Table.from_batches(batches, reader.schema.remove_metadata())
        keys = table["key"].to_numpy()
        # Filtering copies, so the neighbours that came with the first and the last batch are not kept in memory.
        return table.filter((keys >= np.uint64(low)) & (keys <= np.uint64(high - 1)))

    return filter(len, storage.read_each(read, spills))
