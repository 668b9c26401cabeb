"""dropped.json: a few of the documents that were dropped for each reason, by which a user can judge a threshold.

They are the ones with the lowest keys, so they are a fair sample, and the same for any order of files and any runner.
For that reason none names its file. They are not in the manifest, whose content goes to W&B.
"""

from collections.abc import Mapping

from bertscale import storage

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

    def write(self, folder: str) -> None:
        """Shards from which no example was dropped have no such file."""
        if self.by_reason:
            storage.write_json(f"{folder}/{DROPPED}", dict(sorted(self.by_reason.items())))
        else:
            storage.delete(f"{folder}/{DROPPED}")  # an unfinished job with other settings may have left one
