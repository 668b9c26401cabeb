"""The geometry of the report's line charts, which report.html draws as SVG.

A plotting library would add seconds to the end of every run, and a megabyte to the page, for one kind of chart.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from bertscale.monitor.formatting import abbreviate, format_metric

WIDTH, HEIGHT = 320, 180
LEFT, RIGHT, TOP, BOTTOM = 46, 306, 8, 158
MAX_POINTS = 260
MAX_DOTS = 40

Point = tuple[float, float]


@dataclass(frozen=True)
class Series:
    key: str
    run: int  # its place among the report's runs
    points: Sequence[Point]  # (step, value): at least one, all finite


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


def chart(title: str, series: Sequence[Series], last_step: int, restarts: Sequence[int], share: bool) -> Chart:
    values = [value for one in series for _, value in one.points]
    low, high = min(values), max(values)
    if 0 <= low <= high / 2 or math.isclose(low, high, rel_tol=0.005):  # closer, and the labels would be alike
        low, high = min(low, 0), max(high, 0)
    y_ticks = ticks(low, high if high > low else 1)
    last_step = max(last_step, 1)

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / last_step, 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]), 1)

    def path(points: Sequence[Point]) -> str:
        return " ".join(f"{x(step)},{y(value)}" for step, value in points)

    def line(one: Series) -> Line:
        lows, middles, highs = thin(one.points)
        if one.key == "perf/slowest_rank":  # names, not amounts: no line joins them
            dots = [(x(step), y(rank), f"step {step:,.0f}: rank {rank}") for step, rank in middles]
            return Line(one.key, one.run, last=format_metric(one.points[-1][1]), path="", band="", dots=dots)
        dotted = len(one.points) == 1 or (one.key.startswith("eval/") and len(one.points) <= MAX_DOTS)
        return Line(
            key=one.key,
            run=one.run,
            last=format_metric(one.points[-1][1], share),
            path=path(middles),
            band=path([*highs, *reversed(lows)]) if len(middles) < len(one.points) else "",
            dots=[(x(s), y(v), f"step {s:,}: {format_metric(v, share)}") for s, v in one.points] if dotted else [],
        )

    return Chart(
        title=title,
        lines=[line(one) for one in series],
        x_ticks=[
            (x(step), abbreviate(step)) for step in ticks(0, last_step) if step <= last_step and step == int(step)
        ],
        y_ticks=[(y(value), f"{value * 100:.4g}%" if share else abbreviate(value)) for value in y_ticks],
        restarts=[x(step) for step in restarts if step <= last_step],
    )


def thin(points: Sequence[Point]) -> tuple[list[Point], list[Point], list[Point]]:
    """The lowest, median and highest value of each stretch of a long curve, so that no spike is lost."""
    size = math.ceil(len(points) / MAX_POINTS)
    lows, middles, highs = [], [], []
    for first in range(0, len(points), size):
        steps, values = zip(*points[first : first + size], strict=True)
        step = statistics.fmean(steps)
        lows.append((step, min(values)))
        middles.append((step, statistics.median_low(values)))
        highs.append((step, max(values)))
    return lows, middles, highs


def ticks(low: float, high: float) -> list[float]:
    """Three to seven round values that enclose `low` and `high`."""
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough * (1 - 1e-9))
    return [index * gap for index in range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)]
