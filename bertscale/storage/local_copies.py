"""Letting code that knows only local paths read from a bucket and write to one."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bertscale import storage
from bertscale.errors import UserError

# A folder counts as a tokenizer or a model by these, so they go last, and one that was cut short is not taken for one.
_PUBLISHED_LAST = ["tokenizer.json", "vocab.txt", "config.json"]


def require_local(setting: str, location: str | None, reason: str) -> None:
    """Refuse a bucket, which `Path` would take for a local folder named `s3:`."""
    if location and storage.is_remote(location):
        raise UserError(f"{setting}={location}: {reason}")


@contextmanager
def local_copy(folder: str, names: Iterable[str]) -> Iterator[Path]:
    """Yield a local folder with those of the files `names` that `folder` has. A local `folder` is its own copy."""
    if not storage.is_remote(folder):
        yield Path(folder)
        return
    with _standing_in_for(folder) as copy:
        copy.mkdir()
        for name in names:
            with suppress(FileNotFoundError):
                storage.download(f"{storage.absolute(folder)}/{name}", copy / name)
        yield copy


@contextmanager
def publishing(location: str) -> Iterator[Path]:
    """Yield a path to write a file or a folder at, which is then uploaded. A local `location` is written directly."""
    if not storage.is_remote(location):
        yield Path(location)
        return
    with _standing_in_for(location) as draft:
        yield draft
        if draft.is_file():
            storage.upload(draft, location)
            return
        names = list(storage.list_files(str(draft)))
        ordered = [name for name in names if name not in _PUBLISHED_LAST]
        ordered += [name for name in _PUBLISHED_LAST if name in names]
        for name in ordered:
            storage.upload(draft / name, f"{storage.absolute(location)}/{name}")


def require_empty_if_remote(output: str) -> None:
    """Do for a bucket what `files.require_empty` does for a local folder."""
    if not storage.is_remote(output):
        return
    if storage.stat(output).is_file:
        raise UserError(f"output={output} is a file. Name a new or empty folder.")
    if others := list(storage.list_files(output)):
        raise UserError(f"output={output} already holds other files ({others[0]}). Name a new or empty folder.")


@contextmanager
def _standing_in_for(location: str) -> Iterator[Path]:
    """Yield a temporary path with the same last name. A message that names it names `location` instead."""
    location = storage.absolute(location)
    name = location.rpartition("/")[2]
    with tempfile.TemporaryDirectory(prefix="bertscale-") as parent:
        path = Path(parent, name if name.strip(".") else "copy")
        try:
            yield path
        except UserError as error:
            error.args = (str(error).replace(str(path), location),)
            raise
