"""Thinning metrics.jsonl to the few hundred points that a chart can show, in one pass and without losing a spike."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from bertscale.monitor.journal import Row

MAX_POINTS = 260


class Point(NamedTuple):
    """A point stands for one value, or for those of a stretch of neighbouring rows."""

    step: float
    low: float
    median: float
    high: float


@dataclass
class Curve:
    """The finite values of one key."""

    count: int = 0
    last: float = math.nan
    last_step: int = 0
    _exact: list[Point] = field(default_factory=list)
    _thinned: list[Point] = field(default_factory=list)

    @property
    def is_thinned(self) -> bool:
        return self.count > MAX_POINTS

    @property
    def points(self) -> list[Point]:
        return self._thinned if self.is_thinned else self._exact

    @property
    def first(self) -> Point:
        """This is the first value itself, even on a thinned curve."""
        return self._exact[0]

    def add_stretch(self, steps: Sequence[int], values: Sequence[float]) -> None:
        self.count += len(values)
        self.last = values[-1]
        self.last_step = steps[-1]
        self._thinned.append(Point(statistics.fmean(steps), min(values), statistics.median_low(values), max(values)))
        if not self.is_thinned or not self._exact:
            self._exact += [Point(step, value, value, value) for step, value in zip(steps, values, strict=True)]


def thin(rows: Iterable[Row], count: int) -> dict[str, Curve]:
    """Return a curve for each key of about `count` rows."""
    rows = iter(rows)
    stretch_length = math.ceil(max(count, 1) / MAX_POINTS)
    curves = defaultdict[str, Curve](Curve)
    for first in rows:
        steps = defaultdict[str, list[int]](list)
        values = defaultdict[str, list[float]](list)
        for row in chain([first], islice(rows, stretch_length - 1)):
            step = row["step"]
            for key, value in row.items():
                if type(value) in (float, int) and math.isfinite(value):
                    steps[key].append(step)
                    values[key].append(value)
        for key in values:
            curves[key].add_stretch(steps[key], values[key])
    return dict(curves)
