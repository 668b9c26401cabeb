"""Progress of a sharding job. Runners report none, so it is read from the receipts that finished tasks leave."""

import logging
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from bertscale import storage
from bertscale.data.build.job import ShardingJob, TokenizeTask

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 15  # where there is no terminal to draw a bar on


@contextmanager
def show_progress(job: ShardingJob, tasks: Sequence[TokenizeTask]) -> Iterator[None]:
    receipts = {f"{task.name}.json" for task in tasks}
    stage, done, total = _state(job, receipts)
    if done or stage != "Tokenizing":
        log.info("Going on with an unfinished job. %s: %d of %d tasks are done.", stage, done, total)
    console, stop = Console(stderr=True), threading.Event()
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    rows = {stage: bar.add_task(stage, total=total, completed=done)}

    def watch() -> None:
        logged, pause = time.monotonic(), 0.25
        while not stop.wait(pause):
            started = time.monotonic()
            with suppress(OSError):  # the job itself reports storage that fails
                stage, done, total = _state(job, receipts)
                if stage not in rows:
                    for row in rows.values():
                        bar.update(row, visible=False)
                    rows[stage] = bar.add_task(stage, total=total)
                bar.update(rows[stage], completed=done)
                if bar.disable and started - logged > _SECONDS_BETWEEN_LINES:
                    log.info("%s: %d of %d", stage, done, total)
                    logged = started
            pause = max(0.25, 20 * (time.monotonic() - started))

    watcher = threading.Thread(target=watch, daemon=True)
    with bar:
        watcher.start()
        try:
            yield
        finally:
            stop.set()
            watcher.join()


def _state(job: ShardingJob, receipts: set[str]) -> tuple[str, int, int]:
    if not storage.exists(job.work("plan.json")):
        return "Tokenizing", len(receipts & storage.list_files(f"{job.scratch}/tokenized").keys()), len(receipts)
    written = sum(name.endswith(".json") for name in storage.list_files(job.work("written")))
    return "Writing shards", written, storage.read_json(job.work("plan.json"))["buckets"]
