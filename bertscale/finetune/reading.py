"""Reading the items of one set from its files."""

from collections.abc import Iterator, Sequence
from typing import Any

from bertscale.errors import UserError
from bertscale.finetune.kind import TaskKind
from bertscale.finetune.sequences import has_pair
from bertscale.finetune.settings import TaskSettings
from bertscale.readers.formats import read_sample
from bertscale.readers.inputs import InputFile
from bertscale.readers.records import refusing_bad_file


def read_items(
    kind: TaskKind, files: Sequence[InputFile], task: TaskSettings, format: str, encoding: str, labelled: bool
) -> Iterator[Any]:
    """Yield the items of all the files. No file may be empty, and either all items are pairs or none is."""
    first = None
    for file in files:
        item = None
        with refusing_bad_file(file):
            for item in kind.read(read_sample(file, format, encoding), task, labelled):
                first = first or item
                if has_pair(item) and not has_pair(first):
                    raise UserError(f"{item.place} has a second text, and {first.place} has none.")
                if has_pair(first) and not has_pair(item):
                    raise UserError(f"{first.place} has a second text, and {item.place} has none.")
                yield item
        if item is None:
            raise UserError(f"{file.location} holds no records.")
