"""Finding the input files of which no document is held out. Where each is a language or a source, its loss is unknown.

The manifest does not record them, since it must not depend on how the documents were spread over files.
"""

import logging
from collections.abc import Iterable, Sequence
from itertools import groupby

from bertscale import storage
from bertscale.data.build.buckets import KeyRange
from bertscale.data.build.job import ShardingJob
from bertscale.readers.corpus import Document

logger = logging.getLogger(__name__)

_MOST_FILES = 200  # more are the parts of a large corpus, rather than its kinds of text
_FILES_NAMED = 5


class LowestKeys:
    """The lowest keys are held out, so each file's lowest tells whether any of its documents is."""

    def __init__(self) -> None:
        self.by_file: dict[str, int] = {}

    def add(self, documents: Iterable[Document]) -> None:
        for source, of_file in groupby(documents, lambda document: document.place and document.place.source):
            if source:
                lowest = min(document.key for document in of_file)
                self.update({source.file.location: int.from_bytes(lowest[:8])})

    def update(self, by_file: dict[str, int]) -> None:
        for location, key in by_file.items():
            if len(self.by_file) <= _MOST_FILES:
                self.by_file[location] = min(key, self.by_file.get(location, key))

    def not_held_out(self, buckets: Sequence[KeyRange], documents: int) -> list[str]:
        """List the files with no validation text, unless files are many, or are about one document each."""
        ends = [bucket.high for bucket in buckets if bucket.split == "validation"]
        if not ends or len(self.by_file) > min(_MOST_FILES, documents / 2):
            return []
        return sorted(location for location, key in self.by_file.items() if key >= max(ends))


def warn_of_files_not_held_out(job: ShardingJob) -> None:
    """Call this when the job has run, before its scratch folder is deleted."""
    files = storage.read_json(job.work_path("plan.json")).get("not_held_out")
    if files:
        named = ", ".join(files[:_FILES_NAMED]) + (", ..." if len(files) > _FILES_NAMED else "")
        logger.warning(
            f"{len(files)} input file(s) have no document held out, so no validation loss will cover their text: "
            f"{named}. Raise holdout= from {job.config.holdout:g}, or shard each language or source on its own, and "
            "train on them with mixture.NAME.data=."
        )
