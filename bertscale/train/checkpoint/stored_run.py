"""What a run that has begun keeps, read before its job is built: its identity, and what it took from `init=`."""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from bertscale.config.loop import LoopConfig
from bertscale.model.folder import open_model
from bertscale.model.inheritance import Inheritance, Origin
from bertscale.train.checkpoint import history, store
from bertscale.train.checkpoint.identity import Identity
from bertscale.train.checkpoint.mirror import is_abandoned, read_rewinds
from bertscale.train.checkpoint.mirror_folder import MirrorFolder, checkpoint_name
from bertscale.train.checkpoint.mirror_place import require_apart


def stored_identity(config: LoopConfig) -> Identity:
    """Return the identity of the run in `output` or in its mirror. It is empty for a new run."""
    with stored_checkpoint(config) as checkpoint:
        if checkpoint:
            return store.verify(checkpoint, only=store.STATE).identity
    claim = MirrorFolder(config.checkpoint.mirror).read_claim() if config.checkpoint.mirror else None
    return claim.settings if claim else {}


def stored_origin(config: LoopConfig) -> Origin | None:
    """Return None for a new run. A later phase may have changed the checkpoint's `config.json`."""
    with stored_checkpoint(config) as checkpoint:
        if checkpoint is None:
            return None
        latest = open_model(str(checkpoint))
        identity = store.verify(checkpoint, only=store.STATE).identity
        fields = dataclasses.asdict(latest.config)
        first = {name: identity.get(f"model.{name}", value) for name, value in fields.items()}
        return Origin(type(latest.config)(**first), Inheritance.of(latest))


@contextmanager
def stored_checkpoint(config: LoopConfig) -> Iterator[Path | None]:
    """Yield a checkpoint of the run, of one of its seeds or of its mirror. Its tensors may be absent or damaged."""
    with tempfile.TemporaryDirectory(prefix="bertscale-") as scratch:
        yield next(filter(_is_sound, _checkpoints(config, Path(scratch))), None)


def _checkpoints(config: LoopConfig, scratch: Path) -> Iterator[Path]:
    output = Path(config.output)
    mirror = MirrorFolder(config.checkpoint.mirror) if config.checkpoint.mirror else None
    if mirror:
        require_apart(mirror.location, output.resolve())
    mirrored_rewinds = read_rewinds(mirror) if mirror else []
    for run in (output, *sorted(output.glob("seed-*"))):
        rewinds = max(history.read(run), mirrored_rewinds, key=len)
        yield from (one for one in store.list_checkpoints(run) if not is_abandoned(store.state_bytes(one), rewinds))
    if mirror:
        for step, state in sorted(mirror.read_states().items(), reverse=True):
            if state and not is_abandoned(state, rewinds):
                mirror.fetch_folder(checkpoint_name(step), scratch / str(step), without=store.TENSOR_FILES)
                yield scratch / str(step)


def _is_sound(checkpoint: Path) -> bool:
    """One that is not is left for the start of the run to name."""
    with suppress(store.DamagedCheckpoint):
        for name in store.parse_state(store.state_bytes(checkpoint), checkpoint).checksums.keys() - store.TENSOR_FILES:
            store.verify(checkpoint, only=name)
        return True
    return False
