"""What tests of several parts share."""

import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
MODERNBERT = "answerdotai/ModernBERT-base"
BERT_BASE = "google-bert/bert-base-uncased"


def bertscale(*words, check=True, **options):
    """Run the command in a process of its own, as a user does."""
    command = [sys.executable, "-m", "bertscale", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, timeout=600, **options)
    assert done.returncode == 0 or not check, done.stderr
    return done


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
