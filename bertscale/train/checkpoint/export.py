"""`bertscale export`: a checkpoint as a model folder, with no cluster and no DeepSpeed."""

from pathlib import Path

from bertscale import files
from bertscale.config.train import ExportConfig
from bertscale.errors import UserError
from bertscale.train.checkpoint import store


def export(config: ExportConfig) -> Path:
    output = Path(config.output)
    files.require_empty(output)
    store.copy_model(_choose(Path(config.run), config.step), output)
    return output


def _choose(run: Path, step: int | None) -> Path:
    """`run` is a run folder, or is itself a checkpoint."""
    if step is None and not (run / store.STATE).exists():
        if found := store.latest_valid_checkpoint(run):
            return found[0]
        raise UserError(f"run={run} holds no checkpoint.")
    folder = run if step is None else store.checkpoint_folder(run, step)
    if not folder.is_dir():
        held = ", ".join(path.name for path in store.list_checkpoints(run)) or "none"
        raise UserError(f"run={run} has no checkpoint of step {step}. It has: {held}.")
    store.verify(folder)
    return folder
