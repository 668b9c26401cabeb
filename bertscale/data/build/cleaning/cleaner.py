"""Running a job's filters over batches of documents, and accounting for what they drop."""

from collections import Counter
from collections.abc import Sequence

from bertscale.config.corpus import ShardConfig
from bertscale.data.build.cleaning.user_filter import UserFilter
from bertscale.data.dropped import DroppedExamples
from bertscale.readers.corpus import Document


class Cleaner:
    """A document is counted in `dropped` under the first reason that applies to it."""

    def __init__(self, config: ShardConfig, dropped: Counter[str]) -> None:
        self.examples = DroppedExamples()
        self._dropped = dropped
        self._user_filters = {name: UserFilter(name) for name in config.filters}

    @property
    def needs_fields(self) -> bool:
        return bool(self._user_filters)

    def clean(self, documents: Sequence[Document]) -> Sequence[Document]:
        """Return the documents that are kept. What becomes of one does not depend on the others."""
        for name in self._user_filters:
            documents = self._apply_user_filter(name, documents)
        return documents

    def _apply_user_filter(self, name: str, documents: Sequence[Document]) -> list[Document]:
        kept = []
        for document in documents:
            if result := self._user_filters[name].apply(document):
                kept.append(result)
            else:
                self._dropped[name] += 1
                self.examples.add(name, document.key, document.text)
        return kept
