"""The trainer's side of W&B: it starts and ends uploader_process.py, which follows the run's files.

The W&B client can raise, block on the network, install exit hooks and lose its service process. In a process of its
own none of that reaches training, and nothing is lost by it: a new process starts again from metrics.jsonl.
"""

import contextlib
import json
import logging
import os
import re
import subprocess
import sys
import threading
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from bertscale.config.monitor import WandbConfig

# How long W&B may keep a job from ending. A signalled job is killed after 30 seconds by most launchers.
SECONDS_WHEN_STOPPED = 10
SECONDS_WHEN_FINISHED = 120
SECONDS_WITH_MODEL = 900
MAX_LAUNCHES = 5
KEY_VARIABLE = "WANDB_API_KEY"
MESSAGE = re.compile(r"bertscale: (?P<level>\w+) (?P<ours>.+)|wandb: (?:ERROR|WARNING) (?P<theirs>.+)")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class UploaderArgs:
    """The process gets these on its command line. It reads the rest from the run folder."""

    run: str
    mode: str
    project: str
    entity: str | None
    log_model: bool
    examples: bool
    last_step: int  # the last row of metrics.jsonl at launch; W&B may hold later ones from before a restart
    launch_time: float
    trainer_pid: int


class Uploader:
    """Keeps that process running. No method raises, or waits without a limit."""

    def __init__(self, run: Path, config: WandbConfig) -> None:
        self._run = run.resolve()
        self._config = config
        self._mode: str = config.mode
        if config.mode == "auto":
            self._mode = os.environ.get("WANDB_MODE") or "auto"
        self._launches_left = 0 if self._mode == "disabled" else MAX_LAUNCHES
        self._process: subprocess.Popen[bytes] | None = None
        self._relay: threading.Thread | None = None

    def keep_running(self, last_step: int) -> None:
        """Launch the process, or launch it again if it has died."""
        is_running = self._process is not None and self._process.poll() is None
        if is_running or not self._launches_left:
            return
        self._stop(0)
        self._launches_left -= 1
        args = UploaderArgs(
            run=str(self._run),
            mode=self._mode,
            project=self._config.project,
            entity=self._config.entity,
            log_model=self._config.log_model,
            examples=self._config.examples,
            last_step=last_step,
            launch_time=time.time(),
            trainer_pid=os.getpid(),
        )
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "bertscale.monitor.uploader_process", json.dumps(asdict(args))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        except OSError as error:
            logger.warning(f"W&B could not be started: {error}. Training goes on without it.")
            return
        self._relay = threading.Thread(
            target=_relay_messages, args=(self._process.stdout,), name="wandb-relay", daemon=True
        )
        self._relay.start()

    def close(self, last_step: int, complete: bool) -> None:
        """Let W&B take the rest. If its process fails, as when a launcher signals its service, try once more."""
        if not complete:
            seconds = SECONDS_WHEN_STOPPED
        elif self._config.log_model:
            seconds = SECONDS_WITH_MODEL
        else:
            seconds = SECONDS_WHEN_FINISHED
        deadline = time.monotonic() + seconds
        has_failed = self._stop(seconds)
        if has_failed:
            self.keep_running(last_step)
            self._stop(deadline - time.monotonic())

    def _stop(self, seconds: float) -> bool:
        """Tell the process to finish, and kill it after `seconds`. Return whether it failed by itself."""
        process = self._process
        self._process = None
        if not (process and process.stdin and self._relay):
            return False
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(b"\n")  # closing is not enough: a fork of the trainer may hold the pipe too
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            logger.warning("W&B did not finish in time, so it may lack steps. metrics.jsonl has them all.")
            return False
        finally:
            process.kill()
            with contextlib.suppress(subprocess.TimeoutExpired):  # stuck in a file system
                process.wait(1)
            self._relay.join(1)
        if status < 0:
            logger.warning(f"W&B's process was ended by signal {-status}. metrics.jsonl has every step.")
        return status != 0


def redact_key(text: str) -> str:
    """Replace the W&B API key by the name of its variable."""
    key = os.environ.get(KEY_VARIABLE, "").strip()
    return text.replace(key, f"${KEY_VARIABLE}") if key else text


def _relay_messages(output: IO[bytes]) -> None:
    """Pass on our own messages and the client's complaints, each once, by a way that does not tear the progress bar."""
    seen = set()
    with output:
        for line in output:
            match = MESSAGE.fullmatch(redact_key(line.decode(errors="replace").strip()))
            if match and line not in seen:
                seen.add(line)
                level = logging.INFO if match["level"] == "INFO" else logging.WARNING
                logger.log(level, match["ours"] or f"W&B: {match['theirs']}")
