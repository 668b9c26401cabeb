"""Keeping a second process out of a local folder.

The lock is an `flock`, which the system releases when its holder dies. It is taken with filelock's `lock_descriptor`,
because `FileLock` cannot lock a folder, and where locks are missing falls back to a marker file that outlives a crash.
"""

import errno
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import lock_descriptor

logger = logging.getLogger(__name__)

_LOCKS_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class LockHeld(Exception):
    """Another process has the lock. `holder` is like "process 7 on node3", or empty if a folder was locked."""

    def __init__(self, holder: str) -> None:
        super().__init__(holder)
        self.holder = holder


@contextmanager
def locked(path: Path, *, wait: bool = False, note: str = "") -> Iterator[None]:
    """Hold the lock on a lock file, which is created if need be and never deleted, or on a folder itself.

    If another process has the lock, this raises `LockHeld`, or waits for it with `wait`. If the file system has no
    locks, it warns and goes on. A lock file names its holder on the first line, and has `note` on the second.
    """
    is_folder = path.is_dir()
    descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            is_free = lock_descriptor(descriptor, blocking=wait)
        except OSError as error:
            # Network file systems refuse to lock a folder with many different errors.
            if not is_folder and error.errno not in _LOCKS_UNSUPPORTED:
                raise
            folder = path if is_folder else path.parent
            logger.warning(f"The file system of {folder} has no locks, so nothing keeps a second job out of it.")
            is_free = True
        if not is_free:
            raise LockHeld("" if is_folder else _read_holder(descriptor))
        if not is_folder:
            _write_holder(descriptor, note)
        yield
    finally:
        os.close(descriptor)


# Both use the locked descriptor: where flock is emulated by byte-range locks, as on SMB, another one may be refused.
def _read_holder(descriptor: int) -> str:
    with open(descriptor, encoding="utf-8", errors="replace", closefd=False) as file:
        return file.readline().strip()


def _write_holder(descriptor: int, note: str) -> None:
    os.ftruncate(descriptor, 0)
    with open(descriptor, "w", encoding="utf-8", closefd=False) as file:
        file.write(f"process {os.getpid()} on {socket.gethostname()}\n{note}\n")
    os.fsync(descriptor)
