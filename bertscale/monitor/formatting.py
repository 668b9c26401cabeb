"""Numbers, durations and tables, as the console, the alerts and the report write them."""

from collections.abc import Sequence


def format_number(value: float) -> str:
    """Give four significant digits, or all the digits before the point."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def format_duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def format_metric(value: float, percent: bool = False) -> str:
    if percent:
        return f"{value:.1%}"
    return abbreviate(value) if abs(value) >= 1e6 else format_number(value)


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def abbreviate(value: float) -> str:
    """Write 12,000 as "12k", and so on up to trillions."""
    for size, suffix in (1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if size <= abs(value) < 1e15:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"
