"""Copying a run's files into one W&B run. This runs in the uploader's process, never in the trainer's."""

import logging
import math
import os
import shlex
import shutil
import signal
import threading
from pathlib import Path

import wandb

from bertscale.locks import locked
from bertscale.monitor import journal
from bertscale.monitor.journal import Row
from bertscale.monitor.panels import FILLS, STEP
from bertscale.monitor.uploader import UploaderArgs

SECONDS_BETWEEN_READS = 1
SECONDS_TO_CONNECT = 30

logger = logging.getLogger(__name__)


def follow(args: UploaderArgs, trainer_done: threading.Event) -> None:
    """Send what W&B lacks, then each new row, until `trainer_done` is set."""
    folder = Path(args.run) / "wandb"
    folder.mkdir(exist_ok=True)
    with locked(folder / ".lock", wait=True):  # a killed trainer's uploader may still be finishing
        start = journal.of_kind("start", journal.read_events(folder.parent))[-1]
        run = _open_run(args, start, folder)
        if run is not None:
            _upload(run, args, start, trainer_done)


def _open_run(args: UploaderArgs, start: Row, folder: Path) -> wandb.Run | None:
    """Open the W&B run online if that is allowed and works, and otherwise offline. Return None if W&B is disabled."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    # Tables are staged here rather than under a node's home, so that the run folder can be synced from anywhere.
    os.environ.setdefault("WANDB_DATA_DIR", str(folder / "staged"))
    os.environ.pop("WANDB_SERVICE", None)
    if args.mode != "auto":
        os.environ["WANDB_MODE"] = args.mode
    mode = wandb.setup().settings.mode  # `wandb offline` and `wandb disabled` leave theirs in a settings file
    if mode == "disabled":
        return None
    reason = ""
    if mode not in ("offline", "dryrun"):
        try:
            if wandb.login(prompt=False, verify=False):
                run = _init(args, start, online=True)
                logger.info(f"W&B: {run.url}")
                return run
            reason = ", as no key is set up"
        except wandb.Error as error:
            logger.warning(f"W&B could not go online: {' '.join(str(error).split())}")
            wandb.teardown()  # its service would refuse the same id a second time
    # An offline run cannot be continued, so each start writes the whole history again, in place of the last one's.
    for superseded in [*folder.glob(f"offline-run-*-{start['wandb']['id']}*"), folder / "staged"]:
        shutil.rmtree(superseded, ignore_errors=True)
    run = _init(args, start, online=False)
    logger.info(f"W&B is offline{reason}. To upload this run: wandb sync {shlex.quote(run.settings.sync_dir)}")
    return run


def _init(args: UploaderArgs, start: Row, online: bool) -> wandb.Run:
    def stop_trainer() -> None:
        if os.getppid() == args.trainer_pid:
            logger.warning("Stop was pressed in W&B.")
            os.kill(args.trainer_pid, signal.SIGINT)

    return wandb.init(
        **start["wandb"],
        project=args.project,
        entity=args.entity,
        job_type=start["job"],
        config=start["settings"] | {"facts": start["facts"]},
        allow_val_change=True,
        dir=args.run,
        mode="online" if online else "offline",
        resume="allow" if online else None,
        settings=wandb.Settings(
            console="off",
            quiet=True,
            save_code=False,
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", SECONDS_TO_CONNECT)),
            stop_fn=stop_trainer,
            stop_on_fatal_error=False,
            x_stats_pid=args.trainer_pid,
        ),
    )


def _upload(run: wandb.Run, args: UploaderArgs, start: Row, trainer_done: threading.Event) -> None:
    # W&B drops a row whose own step goes backwards, as ours does at a restart, so ours is an ordinary column.
    run.define_metric(STEP)
    run.define_metric("*", step_metric=STEP)
    sent_until = min(run.summary.get(STEP, -1), args.last_step) if run.resumed else -1
    alerted_until = args.launch_time if run.resumed else 0

    metrics = journal.Reader(Path(args.run) / journal.METRICS)
    events = journal.Reader(Path(args.run) / journal.EVENTS)
    fills: dict[int, list[Row]] = {}
    finish = None
    last_round = False
    while not last_round:
        last_round = trainer_done.wait(SECONDS_BETWEEN_READS)
        rows = list(metrics.new_rows())  # first, since a row's fills are written before it
        for event in events.new_rows():
            if event["event"] == "fills" and event["step"] > sent_until:
                fills[event["step"]] = event["fills"]
            elif event["event"] == "alert" and event["time"] > alerted_until:
                run.alert(event["title"], f"At step {event['step']:,}: {event['text']}", "WARN", wait_duration=300)
            elif event["event"] == "finish" and event["time"] >= start["time"]:
                finish = event
        for row in rows:
            if row["step"] > sent_until:
                values = {key: math.nan if value is None else value for key, value in row.items()}
                if row["step"] in fills:
                    values[FILLS] = _table(fills.pop(row["step"]))
                run.log(values)

    if finish and finish["model"] and args.log_model:
        artifact = wandb.Artifact(f"model-{run.id}", type="model", metadata={STEP: finish["step"]})
        artifact.add_dir(finish["model"], skip_cache=True, policy="immutable")  # no copy of the weights is made
        run.log_artifact(artifact)
    run.finish(exit_code=0 if finish else 1)


def _table(fills: list[Row]) -> wandb.Table:
    rows = [[fill["text"], " ".join(fill["expected"]), " ".join(fill["predicted"])] for fill in fills]
    return wandb.Table(columns=["text", "expected", "predicted"], data=rows)
