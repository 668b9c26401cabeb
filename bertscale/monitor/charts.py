"""The geometry of the report's line charts, which report.html draws as SVG.

A plotting library would add seconds to the end of every run, and a megabyte to the page, for one kind of chart.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from bertscale.monitor.curves import Curve
from bertscale.monitor.formatting import abbreviate, format_metric

WIDTH = 320
HEIGHT = 180
# The edges of the area that the curves are drawn in.
LEFT = 46
RIGHT = 306
TOP = 8
BOTTOM = 158
MAX_DOTS = 40


@dataclass(frozen=True)
class Series:
    key: str
    run: int  # its place among the report's runs
    curve: Curve


@dataclass(frozen=True)
class Line:
    key: str
    run: int
    last: str
    path: str
    band: str  # the outline of the lowest and highest values, where one point stands for several
    dots: list[tuple[float, float, str]]  # x, y, tooltip


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    restarts: list[float]


@dataclass(frozen=True)
class _Axes:
    """Turns steps and values into coordinates."""

    last_step: int
    low: float
    high: float

    def x(self, step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / self.last_step, 1)

    def y(self, value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - self.low) / (self.high - self.low), 1)

    def path(self, points: Sequence[tuple[float, float]]) -> str:
        return " ".join(f"{self.x(step)},{self.y(value)}" for step, value in points)


def chart(title: str, series: Sequence[Series], last_step: int, restarts: Sequence[int], percent: bool) -> Chart:
    last_step = max(last_step, 1)
    x_ticks = [step for step in _round_ticks(0, last_step) if step <= last_step and step == int(step)]
    points = [point for one in series for point in one.curve.points]
    y_ticks = _value_ticks(min(point.low for point in points), max(point.high for point in points))
    axes = _Axes(last_step, y_ticks[0], y_ticks[-1])
    return Chart(
        title=title,
        lines=[_line(one, axes, percent) for one in series],
        x_ticks=[(axes.x(step), abbreviate(step)) for step in x_ticks],
        y_ticks=[(axes.y(value), f"{value * 100:.4g}%" if percent else abbreviate(value)) for value in y_ticks],
        restarts=[axes.x(step) for step in restarts if step <= last_step],
    )


def _line(series: Series, axes: _Axes, percent: bool) -> Line:
    curve = series.curve
    lows = [(point.step, point.low) for point in curve.points]
    medians = [(point.step, point.median) for point in curve.points]
    highs = [(point.step, point.high) for point in curve.points]
    if series.key == "perf/slowest_rank":  # ranks are names, not amounts, so no line joins them
        dots = [(axes.x(step), axes.y(rank), f"step {step:,.0f}: rank {rank}") for step, rank in medians]
        return Line(series.key, series.run, last=format_metric(curve.last), path="", band="", dots=dots)
    dots = []
    if curve.count == 1 or (series.key.startswith("eval/") and curve.count <= MAX_DOTS):
        for step, value in medians:
            dots.append((axes.x(step), axes.y(value), f"step {step:,}: {format_metric(value, percent)}"))
    return Line(
        key=series.key,
        run=series.run,
        last=format_metric(curve.last, percent),
        path=axes.path(medians),
        band=axes.path([*highs, *reversed(lows)]) if curve.is_thinned else "",
        dots=dots,
    )


def _value_ticks(low: float, high: float) -> list[float]:
    """Choose the ticks of the y axis. It includes 0 if the values come near it, or if its labels would look alike."""
    if 0 <= low <= high / 2 or math.isclose(low, high, rel_tol=0.005):
        low = min(low, 0)
        high = max(high, 0)
    return _round_ticks(low, high if high > low else 1)


def _round_ticks(low: float, high: float) -> list[float]:
    """Return three to seven round values that enclose `low` and `high`."""
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    return [index * gap for index in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]
