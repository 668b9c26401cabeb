"""Reading the items of one set from its files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from bertscale.errors import UserError
from bertscale.finetune.kind import TaskKind
from bertscale.finetune.reading.label_names import Skipped
from bertscale.finetune.sequences import has_pair
from bertscale.finetune.settings import TaskSettings
from bertscale.readers.formats import read_sample
from bertscale.readers.inputs import InputFile
from bertscale.readers.records import refusing_bad_file


def read_items(
    kind: TaskKind,
    files: Sequence[InputFile],
    task: TaskSettings,
    format: str,
    encoding: str,
    labelled: bool,
    skipped: Counter[str] | None = None,
    logs_columns: bool = False,
) -> Iterator[Any]:
    """Yield the items of all the files. No file may be empty, and either all items are pairs or none is.

    The rows that `skip_labels` leaves out are counted in `skipped`, by their label.
    """
    first = None
    for file in files:
        item = None
        with refusing_bad_file(file):
            sample = replace(read_sample(file, format, encoding), logs_columns=logs_columns)
            for item in kind.read(sample, task, labelled):
                if isinstance(item, Skipped):
                    if skipped is not None:
                        skipped[item.text] += 1
                    continue
                first = first or item
                if has_pair(item) and not has_pair(first):
                    raise UserError(f"{item.place} has a second text, and {first.place} has none.")
                if has_pair(first) and not has_pair(item):
                    raise UserError(f"{first.place} has a second text, and {item.place} has none.")
                yield item
        if item is None:
            raise UserError(f"{file.location} holds no records.")
