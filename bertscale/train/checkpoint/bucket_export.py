"""`bertscale export` from a run in a bucket, such as a mirror, or to a bucket."""

import dataclasses
import json
import logging
import re
import shutil
from pathlib import Path

from bertscale import storage
from bertscale.config.train import ExportConfig
from bertscale.errors import UserError
from bertscale.storage.local_copies import local_copy, publishing, require_empty_if_remote
from bertscale.train.checkpoint import store
from bertscale.train.checkpoint.export import export
from bertscale.train.progress import Progress

logger = logging.getLogger(__name__)


def export_anywhere(config: ExportConfig) -> Path | str:
    """Return where the model is: a `Path`, or the URI of a folder in a bucket."""
    require_empty_if_remote(config.output)
    with local_copy(config.run, [store.STATE]) as run, publishing(config.output) as output:
        if storage.is_remote(config.run):
            _fetch_run(storage.absolute(config.run), run, config.steps)
        export(dataclasses.replace(config, run=str(run), output=str(output)))
    return storage.absolute(config.output) if storage.is_remote(config.output) else output


def _fetch_run(location: str, run: Path, wanted: list[int | str]) -> None:
    """Fetch as much of a run as `export` reads. A checkpoint that is not wanted is an empty folder."""
    if (run / store.STATE).exists():
        _fetch_checkpoint(location, run)
        return
    steps = _finished_steps(location)
    for step in steps:
        store.checkpoint_folder(run, step).mkdir(parents=True)
    named = set(wanted)
    if not wanted or "best" in wanted:
        latest = _fetch_latest(location, run, steps, with_model=not wanted)
        if "best" in wanted and latest.best_step is not None:
            named.add(latest.best_step)
    for step in steps:
        if step in named:
            _fetch_checkpoint(f"{location}/checkpoints/step-{step}", store.checkpoint_folder(run, step))


def _finished_steps(location: str) -> list[int]:
    """List them newest first. A mirror writes a checkpoint's state last, and empties it to withdraw the checkpoint."""
    steps = []
    for name, info in storage.list_files(f"{location}/checkpoints").items():
        match = re.fullmatch(rf"step-(0|[1-9]\d*)/{re.escape(store.STATE)}", name)
        if match and info.size:
            steps.append(int(match[1]))
    if not steps:
        raise UserError(f"run={location} holds no checkpoint.")
    return sorted(steps, reverse=True)


def _fetch_latest(location: str, run: Path, steps: list[int], with_model: bool) -> Progress:
    """Fetch the newest checkpoint that is not damaged."""
    *later, earliest = steps
    for step in later:
        folder = store.checkpoint_folder(run, step)
        try:
            return _fetch_checkpoint(f"{location}/checkpoints/step-{step}", folder, with_model)
        except store.DamagedCheckpoint as error:
            logger.warning(f"{str(error).replace(str(run), location)} Taking the one before.")
            shutil.rmtree(folder)
    folder = store.checkpoint_folder(run, earliest)
    return _fetch_checkpoint(f"{location}/checkpoints/step-{earliest}", folder, with_model)


def _fetch_checkpoint(location: str, folder: Path, with_model: bool = True) -> Progress:
    """Fetch and verify all but the optimizer's moments, which are two thirds of a checkpoint."""
    storage.download(f"{location}/{store.STATE}", folder / store.STATE)
    store.verify(folder, only=store.STATE)
    listed = json.loads((folder / store.STATE).read_bytes())["files"]
    needed = listed.keys() - {store.OPTIMIZER} if with_model else set()
    store.narrow_state(folder, needed)
    for name in needed.intersection(storage.list_files(location)):
        storage.download(f"{location}/{name}", folder / name)
    return store.verify(folder)
