"""Reading from a run's checkpoints what it took from `init=`, which may have been pruned or trained further since."""

import dataclasses
from contextlib import suppress
from pathlib import Path

from bertscale.model.folder import open_model
from bertscale.model.inheritance import Inheritance, Origin
from bertscale.train.checkpoint import history, store


def saved_origin(run: Path, rewinds: list[history.Rewind]) -> Origin | None:
    """Return None if the run has no checkpoint."""
    for folder in store.list_checkpoints(run):
        with suppress(store.DamagedCheckpoint):
            if not history.is_abandoned(store.verify(folder, only=store.STATE), rewinds):
                return read_origin(folder)
    return None


def read_origin(checkpoint: Path) -> Origin:
    """This needs none of the checkpoint's `TENSOR_FILES`. A later phase may have changed its `config.json`."""
    state = store.parse_state(store.state_bytes(checkpoint), checkpoint)
    for name in state.checksums.keys() - store.TENSOR_FILES:
        store.verify(checkpoint, only=name)
    latest = open_model(str(checkpoint))
    identity = state.progress.identity
    fields = {name: identity.get(f"model.{name}", value) for name, value in dataclasses.asdict(latest.config).items()}
    return Origin(type(latest.config)(**fields), Inheritance.of(latest))
