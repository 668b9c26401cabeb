"""dropped.json: a few of the documents that were dropped for each reason, by which a user can judge a threshold.

They are the ones with the lowest keys, so they are a fair sample, and the same for any order of files and any runner.
For that reason none names its file. They are not in the manifest, whose content goes to W&B.
"""

from collections.abc import Mapping

from bertscale import storage
from bertscale.errors import UserError

DROPPED = "dropped.json"
EXAMPLES_PER_REASON = 5
EXCERPT_CHARS = 400

Example = dict[str, str]  # its key in hexadecimal, the start of its text, and a note on why it was dropped


class DroppedExamples:
    """Each task gathers its own, and stores `by_reason` in its receipt. Later stages merge those with `update`."""

    def __init__(self) -> None:
        self.by_reason: dict[str, list[Example]] = {}

    def add(self, reason: str, key: bytes, text: str, note: str = "") -> None:
        excerpt = text if len(text) <= EXCERPT_CHARS else f"{text[:EXCERPT_CHARS]}..."
        self.update({reason: [{"key": key.hex(), "text": excerpt, "note": note}]})

    def update(self, by_reason: Mapping[str, list[Example]]) -> None:
        for reason, examples in by_reason.items():
            distinct = {example["key"]: example for example in [*self.by_reason.get(reason, []), *examples]}
            self.by_reason[reason] = [distinct[key] for key in sorted(distinct)[:EXAMPLES_PER_REASON]]

    def first(self, count: int) -> dict[str, list[Example]]:
        """Return at most `count` for each reason."""
        return {reason: examples[:count] for reason, examples in sorted(self.by_reason.items()) if count}

    def write(self, folder: str) -> None:
        """Shards from which no example was dropped have no such file."""
        if self.by_reason:
            storage.write_json(f"{folder}/{DROPPED}", dict(sorted(self.by_reason.items())))
        else:
            storage.delete(f"{folder}/{DROPPED}")  # an unfinished job with other settings may have left one


def read_dropped_examples(folder: str) -> DroppedExamples:
    location = f"{folder.rstrip('/')}/{DROPPED}"
    examples = DroppedExamples()
    if storage.exists(location):
        try:
            examples.update(storage.read_json(location))
        except (AttributeError, KeyError, TypeError) as error:
            raise UserError(f"{location} is damaged: {error!r}. Training does not need it, so delete it.") from error
    return examples


def describe_counts(dropped: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {_spelled(reason)}" for reason, count in dropped.items()) or "none"


def example_lines(by_reason: Mapping[str, list[Example]], dropped: Mapping[str, int], num_read: int) -> list[str]:
    """Show each reason's examples under its count, the most frequent reason first."""
    lines = []
    for reason in sorted(by_reason.keys() & dropped.keys(), key=lambda reason: (-dropped[reason], reason)):
        lines += ["", f"dropped as {_spelled(reason)}: {dropped[reason]:,} ({dropped[reason] / num_read:.1%})"]
        for example in by_reason[reason]:
            note = f"[{example['note']}] " if example["note"] else ""
            lines.append(f"  {note}{' ¶ '.join(example['text'].splitlines())}")
    return lines


def _spelled(reason: str) -> str:
    """The name of a setting or of a user's function is shown as it is typed."""
    return reason.replace("_", " ") if reason.isidentifier() else reason
