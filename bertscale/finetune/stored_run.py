"""What a run that has begun says of itself, before the step loop resumes it."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from bertscale.errors import UserError
from bertscale.train.checkpoint import store


def stored_checkpoints(output: Path) -> Iterator[Path]:
    """Yield the checkpoints of the run in `output`, and then those of each of its seeds."""
    for run in (output, *sorted(output.glob("seed-*"))):
        yield from store.list_checkpoints(run)


def stored_identity(output: Path) -> dict[str, Any] | None:
    """Return the identity of the run in `output`, or of one of its seeds. Return None if none has a checkpoint."""
    for checkpoint in stored_checkpoints(output):
        with suppress(UserError):  # the step loop reports a damaged checkpoint
            return store.verify(checkpoint, only=store.STATE).identity
    return None
