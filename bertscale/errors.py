"""The exceptions that are shown without a traceback."""

import difflib
from collections.abc import Iterable

from bertscale.terminal import printable


class UserError(Exception):
    """Something is wrong with the input, the settings or the machine. The message names the cause and the remedy."""

    exit_status = 1

    def __str__(self) -> str:
        return printable(super().__str__())  # a message may quote a file's name, a label or a text


class Stopped(UserError):
    """A run was told to stop, and saved first."""

    exit_status = 75  # EX_TEMPFAIL, by which a job script knows to queue it again


class Diverged(UserError):
    """A run's loss has left its course, and the same command again would not mend that."""

    exit_status = 65  # EX_DATAERR, by which a job script knows not to queue it again


class OutputsNotFinite(UserError):
    """A model gave NaN or an infinity when it was scored. In training, its last steps have wrecked it."""


class ShowSettings(Exception):
    """`--cfg job` asked for a command's settings in place of its work. They are the message, as YAML."""


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Return a sentence that offers the nearest of `known`, or "" when none is near."""
    nearest = difflib.get_close_matches(typed, list(known), n=1, cutoff=0.5)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def check_format_version(found: object, known: int, what: str) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(found, int):
        raise UserError(f"{what} has no format_version, so bertscale did not write it.")
    if found > known:
        raise UserError(f"{what} has format_version {found}, and this release reads up to {known}. Upgrade bertscale.")
