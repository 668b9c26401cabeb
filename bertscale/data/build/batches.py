"""Gathering a stream of documents into batches of bounded size."""

from collections.abc import Iterable, Iterator

from bertscale.readers.corpus import Document


def in_batches(documents: Iterable[Document], batch_chars: int) -> Iterator[list[Document]]:
    batch = []
    size = 0
    for document in documents:
        batch.append(document)
        size += len(document.text) + 100  # a very short document still takes memory
        if size >= batch_chars:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
