"""A comparison under a launcher: `deepspeed launch/compare.py init=[A,B] suite=FILE output=DIR`."""

import sys

from bertscale.cli import main

if __name__ == "__main__":
    main(["compare", *sys.argv[1:]])
