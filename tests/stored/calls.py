"""Calling bertscale as a program does, and comparing its answers with those of an earlier release."""

import io
import json
import logging
import runpy
import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from bertscale import api
from tests.stored.release_1.cases import STORED

ANSWERS = json.loads((STORED / "answers.json").read_text(encoding="utf-8"))


@dataclass(frozen=True)
class Program:
    """A user's program. It works in `folder`, and runs on a rank that has imported torch and DeepSpeed already."""

    rank: Any
    folder: Path

    def call(self, line, *words, **keywords):
        """Call the function in `bertscale.api` that the first word of `line` names."""
        name, *settings = line.split()
        return self._run(getattr(api, name), *settings, *words, **keywords)

    def command(self, line, *words):
        """Run `python -m bertscale`, and return its standard output."""
        return self._run(_command, *line.split(), *words)

    def _run(self, function, /, *words, **keywords):
        [result] = self.rank.each(_in_folder, self.folder, function, words, keywords)
        return result


def _in_folder(folder, function, words, keywords):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("WANDB_MODE", "disabled")
        patch.delenv("WANDB_PROJECT", raising=False)
        return function(*words, **keywords)


def _command(*words):
    # The command line sets up logging for its whole process, which other tests share.
    logger = logging.getLogger("bertscale")
    level = logger.level
    with (
        mock.patch.multiple(logger, handlers=list(logger.handlers), propagate=logger.propagate),
        mock.patch.object(sys, "argv", ["bertscale", *words]),
        redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            runpy.run_module("bertscale", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, f"bertscale {' '.join(words)} exited with status {stop.code}"
        finally:
            logger.setLevel(level)
    return printed.getvalue()


def assert_includes(found, expected, tolerance=1e-4, place="result"):
    """`found` has all that `expected` has, in the same types. Its dictionaries may have more keys."""
    assert isinstance(found, type(expected)), f"{place} is {found!r}, and was {expected!r}"
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{place} has lost {key!r}"
            assert_includes(found[key], value, tolerance, f"{place}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), f"{place} has {len(found)} items, and had {len(expected)}"
        for index, value in enumerate(expected):
            assert_includes(found[index], value, tolerance, f"{place}[{index}]")
    elif isinstance(expected, float):
        relative = 1e-3 if "grad_norm" in place else 0  # it amplifies rounding far more than a loss does
        assert found == pytest.approx(expected, abs=tolerance, rel=relative), f"{place} is {found}, and was {expected}"
    else:
        assert found == expected, f"{place} is {found!r}, and was {expected!r}"


def without_losses(curve):
    """What is left of a curve where dropout may draw other masks: the schedule, and the order of the examples."""
    return [{key: row[key] for key in ("step", "train/lr", "train/tokens", "train/examples")} for row in curve]


def assert_has_lines(found, expected):
    """There may be more lines, and more at the end of a line."""
    assert isinstance(found, str)
    for line in expected.splitlines():
        assert any(candidate.startswith(line) for candidate in found.splitlines()), f"{line!r} is not in:\n{found}"
