"""What is asked of an object store, and an object as a file."""

import errno
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple, Protocol

import pyarrow as pa

from bertscale.storage.retries import StoreError

PART_BYTES = 32 << 20  # of a large upload or download
PARTS_AT_ONCE = 4

OnProgress = Callable[[], None]
"""It is called for each part of a copy, in the caller's thread. If it raises, the copy ends and nothing appears."""


class StoredObject(NamedTuple):
    key: str
    size: int  # as stored
    modified: datetime
    is_gzip_encoded: bool = False  # GCS would serve it decompressed, at another size and with no ranges


class Listing(NamedTuple):
    objects: list[StoredObject]  # with any folder markers, whose keys end in a slash
    folders: list[str]  # the prefixes, each ending in a slash, that a listing of one level did not enter


class Bucket(Protocol):
    """Each method waits out passing faults, and raises `StoreError` for others, with status 404 for a missing key."""

    def head(self, key: str) -> StoredObject: ...

    def first_key(self, prefix: str) -> str | None: ...

    def list(self, prefix: str, recursive: bool) -> Listing: ...

    def read(self, key: str, start: int, end: int) -> bytes:
        """Return the stored bytes from `start` up to `end`, of which there must be at least one."""

    def put(self, key: str, data: pa.Buffer) -> None: ...

    def upload(self, key: str, file: pa.NativeFile, on_progress: OnProgress) -> None:
        """Write an object in parts. It appears when the last part has arrived."""

    def delete(self, key: str) -> None: ...


class RemoteFile(pa.PythonFile):
    """An object as a read-only Arrow file. Each read is one ranged request, which is tried again by itself."""

    def __init__(self, reader: "ObjectReader", mode: str) -> None:
        self._reader = reader

    def read_at(self, nbytes: int, offset: int) -> bytes:
        """Arrow's own would seek and read under a lock, and so let only one thread wait for the store at a time."""
        return self._reader.read_at(nbytes, offset)


class ObjectReader(io.RawIOBase):
    def __init__(self, bucket: Bucket, stored: StoredObject, location: str) -> None:
        self._bucket = bucket
        self._stored = stored
        self._location = location
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._stored.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self.read_at(self._stored.size if size < 0 else size, self._position)
        self._position += len(data)
        return data

    def read_at(self, size: int, offset: int) -> bytes:
        end = min(offset + size, self._stored.size)
        if end <= offset:  # HTTP has no empty range, and a store answers one with 416
            return b""
        with expecting_object(self._location):
            data = self._bucket.read(self._stored.key, offset, end)
        if len(data) != end - offset:
            raise StoreError(
                f"{self._location} gave {len(data):,} bytes where {end - offset:,} were asked for. "
                "It has changed while it was being read, or the store does not serve ranges of it."
            )
        return data


@contextmanager
def expecting_object(location: str) -> Iterator[None]:
    """Raise for a missing object what a local file system raises for a missing file."""
    try:
        yield
    except StoreError as error:
        if error.status == 404:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), location) from error
        raise
