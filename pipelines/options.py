"""Reading the options that are meant for Beam, before Beam is imported."""

from collections.abc import Iterable


def parse_options(words: Iterable[str]) -> dict[str, str]:
    """Map each `--name=value` from "--name" to "value". An option without a value maps to ""."""
    options = {}
    for word in words:
        name, _, value = word.partition("=")
        options[name] = value
    return options


def runner_name(options: dict[str, str]) -> str:
    """Shorten the runner to a name like "dask", from any of the spellings that Beam takes."""
    class_name = options.get("--runner", "direct").rpartition(".")[2]
    return class_name.lower().removesuffix("runner")
