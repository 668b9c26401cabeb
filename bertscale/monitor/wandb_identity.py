"""Which W&B run a run folder writes into. Two folders never share one."""

import logging
import os
import uuid
from pathlib import Path
from typing import Any

from bertscale.config.monitor import WandbConfig
from bertscale.monitor import journal
from bertscale.monitor.journal import Row

logger = logging.getLogger(__name__)


def choose_identity(
    run: Path, wandb: WandbConfig, settings: dict[str, Any], starts: list[Row], parent: Path | None
) -> Row:
    """Return the run's id, name and group. `starts` are its earlier ones, and `parent` is its initial model."""
    name = wandb.name or os.environ.get("WANDB_NAME") or run.resolve().name
    original = _copied_from(run, settings, starts)
    run_id = _requested_id(run, original)
    if not run_id and starts and not original:
        run_id = starts[-1]["wandb"]["id"]
    run_id = run_id or uuid.uuid4().hex[:12]
    if original:
        logger.info(f"{run} is a copy of {original}, so it gets a W&B run of its own, {run_id}.")
    if starts:
        return {"id": run_id, "name": name, "group": starts[-1]["wandb"]["group"]}
    group_of_parent = _identity_in(parent.resolve().parent).get("group") if parent else None
    group = os.environ.get("WANDB_RUN_GROUP") or group_of_parent or f"{name[:64]}-{run_id}"
    return {"id": run_id, "name": name, "group": group}


def _copied_from(run: Path, settings: dict[str, Any], starts: list[Row]) -> Path | None:
    """Return the folder that this run was last started in, if that is another one and still holds the run.

    A folder that was moved leaves none behind. One that was restored from a mirror still has that mirror.
    """
    if not starts:
        return None
    start = starts[-1]
    if _mirror(settings) and _mirror(settings) == _mirror(start["settings"]):
        return None
    folder = Path(start.get("folder") or start["settings"].get("output") or run)  # release 1 recorded no folder
    return folder if _holds(folder, start["wandb"]["id"]) and not folder.samefile(run) else None


def _mirror(settings: dict[str, Any]) -> str | None:
    return settings.get("checkpoint", {}).get("mirror")


def _requested_id(run: Path, original: Path | None) -> str | None:
    """Return WANDB_RUN_ID, unless a related folder has taken it, as the first of several seeds does."""
    requested = os.environ.get("WANDB_RUN_ID")
    if not requested or (not original and _holds(run, requested)):
        return requested
    related = [events.parent for events in run.resolve().parent.glob(f"*/{journal.EVENTS}")]
    for folder in [original, *related] if original else related:
        if _holds(folder, requested):
            logger.warning(f"WANDB_RUN_ID={requested} belongs to {folder}, so {run} has another id in W&B.")
            return None
    return requested


def _holds(folder: Path, run_id: str) -> bool:
    return _identity_in(folder).get("id") == run_id


def _identity_in(folder: Path) -> Row:
    try:
        return journal.of_kind("start", journal.read_events(folder))[-1]["wandb"]
    except Exception:  # not a run of ours, or not one that we may read
        return {}
