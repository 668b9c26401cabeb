"""The report's figures for each named set, and for each file of minimal pairs."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from bertscale.monitor.curves import Curve
from bertscale.monitor.formatting import abbreviate, format_metric
from bertscale.monitor.panels import SET_LOSS, SET_TOKENS, Panel

Curves = Mapping[str, Curve]

_PAIR_FILE_ACCURACY = r"^eval/minimal_pairs/(.+)/accuracy$"


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


def is_breakdown(key: str) -> bool:
    """Say whether a key is a set's or the minimal pairs', of which there are too many to chart each."""
    return key.count("/") > 1


def set_panels(keys: Iterable[str]) -> list[Panel]:
    """Give each set a chart of its own, since what one forgets is small beside the gaps between sets."""
    return [Panel(f"MLM loss of {name}", (key,)) for name, key in _names(SET_LOSS, keys).items()]


def tables(curves: Curves) -> list[Table]:
    return [table for table in (_sets(curves), _pair_files(curves)) if table.rows]


def _sets(curves: Curves) -> Table:
    losses = _names(SET_LOSS, curves)
    rows = []
    for name in sorted(losses | _names(SET_TOKENS, curves)):
        tokens = curves.get(f"train/tokens/{name}")
        row = [name, abbreviate(tokens.last) if tokens else "only scored"]
        if name in losses:
            loss = curves[losses[name]]
            row += [*_first_and_last(loss), f"{loss.last - loss.first.median:+.3f}" if loss.count > 1 else ""]
            row.append(format_metric(curves[f"eval/{name}/mlm_accuracy"].last, percent=True))
            row.append(format_metric(curves[f"eval/{name}/examples"].last))
        else:
            row += ["", "", "", "", "0"]
        rows.append(row)
    header = ["Set", "Tokens seen", "First MLM loss", "Last MLM loss", "Change", "MLM accuracy", "Examples scored"]
    return Table("What the model gained or forgot, by set", header, rows)


def _pair_files(curves: Curves) -> Table:
    rows = [
        [name, *_first_and_last(curves[key], percent=True)] for name, key in _names(_PAIR_FILE_ACCURACY, curves).items()
    ]
    return Table("Minimal pairs by file", ["File", "First accuracy", "Last accuracy"], rows)


def _names(pattern: str, keys: Iterable[str]) -> dict[str, str]:
    """Return the keys that match, by the name that the pattern's one group finds in each."""
    return {match[1]: key for key in sorted(keys) if (match := re.fullmatch(pattern, key))}


def _first_and_last(curve: Curve, percent: bool = False) -> list[str]:
    ends = [(curve.first.median, curve.first.step), (curve.last, curve.last_step)]
    return [f"{format_metric(value, percent)} at step {step:,}" for value, step in ends]
