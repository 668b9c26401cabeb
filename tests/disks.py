"""Ranks on one machine that are nodes with a disk each."""

import os
import sys

_TOUCHES = {"open", "os.listdir", "os.scandir", "os.mkdir", "os.rename", "os.remove"}


def on_own_disk(disks):
    """Work in `disks/RANK`, where a relative output= then lies. A rank that touches rank 0's disk dies of it."""
    own = disks / os.environ["RANK"]
    own.mkdir(parents=True, exist_ok=True)
    os.chdir(own)
    forbidden = str((disks / "0").resolve())

    def watch(event, arguments):
        if event in _TOUCHES and str(arguments[0]).startswith(forbidden):
            print(f"Rank {own.name} touched {arguments[0]}.", file=sys.stderr, flush=True)
            os._exit(99)

    if own.name != "0":
        sys.addaudithook(watch)
