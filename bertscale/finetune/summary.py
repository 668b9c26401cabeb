"""A run's results for a terminal, where the whole JSON would push any warning out of view. It needs no torch."""

from typing import Any

from bertscale.monitor.formatting import align_columns, format_number


def summary(results: dict[str, Any]) -> str:
    deviations = results.get("std", {})
    rows = [
        [name, _number(value), f"± {_number(deviations[name])}" if deviations.get(name) else ""]
        for name, value in results.items()
        if name != "format_version" and isinstance(value, int | float | None)
    ]
    sizes = ", ".join(f"{name} {counts['records']:,}" for name, counts in results["data"].items())
    remarks = [f"Records: {sizes}.", results.get("optimistic"), "The run's results.json has the rest."]
    if "seeds" in results:
        remarks.insert(0, f"These are the means and the standard deviations of {len(results['seeds'])} seeds.")
    return "\n".join([*align_columns(rows), *filter(None, remarks)])


def _number(value: float | None) -> str:
    return "undefined" if value is None else format_number(value)
