"""What a run that has begun says of itself, before the step loop resumes it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from bertscale.errors import UserError
from bertscale.train.checkpoint import store


def stored_identity(output: Path) -> dict[str, Any] | None:
    """Return the identity of the run in `output`, or of one of its seeds. Return None if none has a checkpoint."""
    for run in (output, *sorted(output.glob("seed-*"))):
        for checkpoint in store.list_checkpoints(run):
            with suppress(UserError):  # the step loop reports a damaged checkpoint
                return store.verify(checkpoint, only=store.STATE).identity
    return None
