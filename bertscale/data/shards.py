"""One shard: an Arrow IPC file whose header lists the size and checksum of each record batch.

The manifest vouches for the header and the header for each block, so a reader checks just the bytes it fetches, and
checks them before Arrow parses them.
"""

import functools
import hashlib
import zlib
from collections.abc import Sequence
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from bertscale import storage
from bertscale.data.examples import Examples
from bertscale.data.manifest import FORMAT_VERSION, Manifest, ShardFile, save_shard_tokenizer, write_manifest
from bertscale.errors import UserError
from bertscale.text.ragged import offsets_of
from bertscale.text.tokenizer import Tokenizer

BLOCK_ROWS = 64
MAX_OPEN_FILES = 128
_MAGIC_BYTES = 8  # "ARROW1", padded; the schema follows


def id_dtype(vocab_size: int) -> type[np.unsignedinteger]:
    return np.uint16 if vocab_size <= 1 << 16 else np.uint32


def write_shard(location: str, path: str, examples: Examples, vocab_size: int) -> ShardFile:
    """Write one shard at `path` within the folder `location`, and return its entry for the manifest."""
    table = _to_table(examples, vocab_size)
    blocks = _blocks(_serialize(table))  # a draft, since the header that describes the blocks comes before them
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "block_bytes": ",".join(str(len(block)) for block in blocks),
        "block_crc32": ",".join(str(zlib.crc32(block)) for block in blocks),
    }
    del blocks
    data = _serialize(table.replace_schema_metadata(metadata))
    storage.write_bytes(f"{location}/{path}", data)
    header = data[: _message_ends(data, limit=1)[0]]
    return ShardFile(
        path=path,
        rows=len(examples),
        tokens=len(examples.input_ids),
        bytes=len(data),
        sha256=_sha256(data),
        header_bytes=len(header),
        header_sha256=_sha256(header),
    )


def write_shards(
    output: Path, tokenizer: Tokenizer, max_length: int, train: Sequence[Examples], validation: Sequence[Examples]
) -> None:
    """Write a finished folder of shards from examples that were made elsewhere: a file for each item, rows as given."""
    location = str(output)

    def write_split(split: str, parts: Sequence[Examples]) -> list[ShardFile]:
        return [write_shard(location, f"{split}/{i:05d}.arrow", part, tokenizer.size) for i, part in enumerate(parts)]

    save_shard_tokenizer(location, tokenizer, max_length)
    train_files = write_split("train", train)
    validation_files = write_split("validation", validation)
    manifest = Manifest({"max_length": max_length}, {}, tokenizer.fingerprint, train_files, validation_files)
    write_manifest(location, manifest)


class OpenFiles:
    """Keeps the local files that were read last open. Many readers share one, since a process may open only so many."""

    def __init__(self) -> None:
        # They are not mapped: a mapped file that is cut in place kills its reader with a bus error.
        self.get = functools.lru_cache(MAX_OPEN_FILES)(storage.open_file)


class ShardReader:
    """Reads blocks of `BLOCK_ROWS` examples, from any number of threads, and checks each one."""

    def __init__(self, location: str, file: ShardFile, open_files: OpenFiles | None = None) -> None:
        self.name = f"{str(location).rstrip('/')}/{file.path}"
        self._expected = file
        # An object in a bucket takes no descriptor, and opening it again would take a request.
        self._open_files = open_files if open_files and not storage.is_remote(self.name) else OpenFiles()
        try:
            size = self._open_files.get(self.name).size()
        except FileNotFoundError as error:
            raise self._error("is missing") from error
        if size != file.bytes:
            raise self._error(f"was cut or replaced: it has {size:,} bytes, not {file.bytes:,}")
        header = self._read(0, file.header_bytes)
        if _sha256(header) != file.header_sha256:
            raise self._error("is damaged, or is another file than the manifest lists")
        self._schema = pa.ipc.read_schema(pa.py_buffer(header)[_MAGIC_BYTES:])
        self._sizes = np.fromstring(self._schema.metadata[b"block_bytes"], np.int64, sep=",")
        self._checksums = np.fromstring(self._schema.metadata[b"block_crc32"], np.int64, sep=",")
        self._starts = file.header_bytes + offsets_of(self._sizes)[:-1]

    @property
    def num_blocks(self) -> int:
        return len(self._sizes)

    @property
    def bytes_per_block(self) -> int:
        return self._expected.bytes // max(1, self.num_blocks)

    def block(self, index: int) -> Examples:
        """Read and check one block. Its offsets are int64, and its other arrays int32."""
        return self.parse(index, self.fetch(range(index, index + 1))[index])

    def fetch(self, blocks: range) -> dict[int, bytes]:
        """Return the unchecked bytes of neighbouring blocks, by one read."""
        edges = offsets_of(self._sizes[blocks.start : blocks.stop])
        data = self._read(int(self._starts[blocks.start]), int(edges[-1]))
        return {index: data[start:end] for index, (start, end) in zip(blocks, pairwise(edges), strict=True)}

    def parse(self, index: int, data: bytes) -> Examples:
        if zlib.crc32(data) != self._checksums[index]:
            raise self._error(f"is damaged in block {index}")
        return _from_batch(pa.ipc.read_record_batch(pa.py_buffer(data), self._schema))

    def read_verified(self) -> Examples:
        """Return the whole file, after checking every byte of it."""
        data = pa.py_buffer(self._read(0, self._expected.bytes))
        if _sha256(data) != self._expected.sha256:
            raise self._error("is damaged: its checksum is not the one in the manifest")
        batches = pa.ipc.open_file(data).read_all().combine_chunks().to_batches()
        return Examples.concatenate([_from_batch(batch) for batch in batches])

    def _read(self, offset: int, size: int) -> bytes:
        try:
            data = self._open_files.get(self.name).read_at(size, offset)
        except OSError as error:
            raise UserError(f"The shard {self.name} could not be read: {error}") from error
        if len(data) < size:
            raise self._error("was emptied or cut while it was being read")
        return data

    def _error(self, what: str) -> UserError:
        return UserError(f"The shard {self.name} {what}. Copy it again, or make the shards again.")


def _sha256(data: bytes | pa.Buffer) -> str:
    return hashlib.sha256(data).hexdigest()


def _to_table(examples: Examples, vocab_size: int) -> pa.Table:
    def lists(offsets: np.ndarray, values: np.ndarray, dtype: type) -> pa.Array:
        return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), np.asarray(values, dtype))

    return pa.table(
        {
            "input_ids": lists(examples.offsets, examples.input_ids, id_dtype(vocab_size)),
            "first_length": np.asarray(examples.first_length, np.uint16),
            "masked_positions": lists(examples.masked_offsets, examples.masked_positions, np.uint16),
            "masked_labels": lists(examples.masked_offsets, examples.masked_labels, id_dtype(vocab_size)),
            "next_sentence_label": np.asarray(examples.next_sentence_label, np.uint8),
        }
    )


def _from_batch(batch: pa.RecordBatch) -> Examples:
    ids = batch["input_ids"]
    positions = batch["masked_positions"]
    labels = batch["masked_labels"]
    return Examples(
        input_ids=ids.values.to_numpy().astype(np.int32),
        offsets=ids.offsets.to_numpy().astype(np.int64),
        first_length=batch["first_length"].to_numpy().astype(np.int32),
        masked_positions=positions.values.to_numpy().astype(np.int32),
        masked_labels=labels.values.to_numpy().astype(np.int32),
        masked_offsets=positions.offsets.to_numpy().astype(np.int64),
        next_sentence_label=batch["next_sentence_label"].to_numpy().astype(np.int32),
    )


def _serialize(table: pa.Table) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    # Options are spelt out because Arrow otherwise takes some from the environment.
    with pa.ipc.new_file(sink, table.schema, options=pa.ipc.IpcWriteOptions(use_threads=False)) as writer:
        writer.write_table(table, max_chunksize=BLOCK_ROWS)
    return sink.getvalue()


def _message_ends(data: pa.Buffer, limit: int | None = None) -> list[int]:
    """Return the offsets at which the schema and then each record batch end."""
    stream = pa.BufferReader(data)
    stream.seek(_MAGIC_BYTES)
    return [stream.tell() for _ in islice(pa.ipc.MessageReader.open_stream(stream), limit)]


def _blocks(data: pa.Buffer) -> list[pa.Buffer]:
    return [data[start:end] for start, end in pairwise(_message_ends(data))]
