"""Trying a cluster before a job: `deepspeed launch/check.py model=base`, or the same with `torchrun`."""

import sys

from bertscale.cli import main

if __name__ == "__main__":
    main(["check", *sys.argv[1:]])
