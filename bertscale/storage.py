"""Reading and writing files that are named by a local path, an s3:// URI or a gs:// URI."""

import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
from pyarrow import fs

from bertscale import files
from bertscale.errors import UserError

T = TypeVar("T")
_READS_AT_ONCE = 16


def is_remote(location: str) -> bool:
    return "://" in location


def absolute(location: str) -> str:
    """Return a name that means the same to a worker with another working folder."""
    if is_remote(location):
        return location.rstrip("/")
    return os.path.normpath(Path(location).expanduser().absolute())


def resolve(location: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of a location, and the path within it."""
    if not is_remote(location):
        return fs.LocalFileSystem(), str(Path(location).expanduser().absolute())
    scheme, _, path = location.partition("://")
    if scheme not in ("s3", "gs"):
        raise UserError(f"{location}: {scheme}:// is not supported. Use a local path, s3:// or gs://.")
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    bucket = path.partition("/")[0]
    return _object_store(scheme, bucket, endpoint), path.rstrip("/")


@functools.cache
def _object_store(scheme: str, bucket: str, endpoint: str | None) -> fs.FileSystem:
    if scheme == "gs":
        return fs.GcsFileSystem()
    # Only AWS can say where a bucket is, so it is not asked about another service's bucket.
    region = os.environ.get("AWS_REGION") if endpoint else fs.resolve_s3_region(bucket)
    return fs.S3FileSystem(region=region, endpoint_override=endpoint)


def stat(location: str) -> fs.FileInfo:
    filesystem, path = resolve(location)
    return filesystem.get_file_info(path)


def exists(location: str) -> bool:
    return bool(stat(location).type != fs.FileType.NotFound)


def list_files(folder: str, recursive: bool = True) -> dict[str, fs.FileInfo]:
    """List the files below a folder by their relative paths, sorted. A folder that does not exist has none."""
    filesystem, path = resolve(folder)
    found = filesystem.get_file_info(fs.FileSelector(path, allow_not_found=True, recursive=recursive))
    found.sort(key=lambda info: info.path)
    return {info.path[len(path) :].lstrip("/"): info for info in found if info.is_file}


def open_file(location: str, mapped: bool = False) -> pa.NativeFile:
    """Open a file for reading at any offset. On an object store each read is a ranged request."""
    filesystem, path = resolve(location)
    return pa.memory_map(path) if mapped and not is_remote(location) else filesystem.open_input_file(path)


def read_bytes(location: str) -> bytes:
    with open_file(location) as file:
        return bytes(file.read())


def read_json(location: str) -> Any:
    try:
        return json.loads(read_bytes(location))
    except ValueError as error:
        raise UserError(f"{location} is damaged: {error}") from error


def read_each(read: Callable[[str], T], locations: Sequence[str]) -> Iterator[T]:
    """Apply `read` to each location in order. On an object store, where a read mostly waits, several run at once."""
    if not any(map(is_remote, locations)):
        yield from map(read, locations)
        return
    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        for start in range(0, len(locations), _READS_AT_ONCE):
            yield from pool.map(read, locations[start : start + _READS_AT_ONCE])


def write_bytes(location: str, data: bytes | pa.Buffer) -> None:
    """Write a file that appears whole or not at all, even when two workers write it at once."""
    filesystem, path = resolve(location)
    try:
        if is_remote(location):
            _upload(filesystem, path, data)
        else:
            files.write_shared(Path(path), memoryview(data))
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise UserError(f"Could not write {location}: {reason}. Fix that and run the command again.") from error


def _upload(filesystem: fs.FileSystem, path: str, data: bytes | pa.Buffer) -> None:
    """Upload under a temporary name, because closing a stream after an error publishes what it has so far."""
    folder, _, name = path.rpartition("/")
    partial = f"{folder}/{files.unique_partial_name(name)}"
    try:
        with filesystem.open_output_stream(partial, compression=None) as stream:
            stream.write(data)
        filesystem.move(partial, path)
    except OSError:
        with suppress(OSError):
            filesystem.delete_file(partial)
        raise


def write_json(location: str, value: Any) -> None:
    write_bytes(location, json.dumps(value, indent=1).encode() + b"\n")


def delete(location: str) -> None:
    """Delete a file or a whole folder, if it is there."""
    filesystem, path = resolve(location)
    with suppress(FileNotFoundError):
        if stat(location).is_file:
            filesystem.delete_file(path)
        else:
            filesystem.delete_dir(path)
