"""Room on the run folder's disk, and what to say when there is none."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bertscale.errors import UserError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT)
_MAKE_ROOM = (
    "Free some space and run the same command again, or move the run folder to a larger disk and name it as output=."
)


def fits(size: int, folder: Path) -> bool:
    disk = shutil.disk_usage(folder)
    return disk.free >= size or disk.total == 0  # some mounted buckets report no size


def require_for_checkpoint(run: Path, size: int) -> None:
    """Refuse to take steps that could not be saved."""
    if not fits(size, run):
        free = _as_text(shutil.disk_usage(run).free)
        raise UserError(f"The disk of {run} is too full to train on: {free} are free. {_advice(size)}")


def failed_save(folder: Path, error: OSError, size: int) -> UserError:
    remedy = _advice(size) if error.errno in _NO_ROOM else "Fix that, and run the same command again."
    return UserError(f"Could not write {folder}: {error.strerror or error}. Earlier checkpoints are unharmed. {remedy}")


@contextmanager
def explaining_failed_write(path: Path, size: int = 0) -> Iterator[None]:
    """Name a full disk under anything but a save. `size` is what `path` takes, if that is known."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        takes = f" It takes {_as_text(size)}." if size else ""
        raise UserError(
            f"Could not write {path}: {error.strerror}.{takes} No checkpoint is harmed. "
            "Make room on that disk, or use another one, and run the command again."
        ) from error


def _advice(size: int) -> str:
    return (
        f"A checkpoint takes {_as_text(size)}, and the disk needs room for one more than it keeps, even with "
        f"checkpoint.keep=1, since an old one is removed only once the new one is whole. {_MAKE_ROOM}"
    )


def _as_text(size: int) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.2f} MB"
