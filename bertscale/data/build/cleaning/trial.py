"""`trial_mb=`: trying the filters on a sample of the corpus, in this process, with nothing written."""

from collections.abc import Iterator, Sequence
from typing import TypeVar

from bertscale.config.corpus import ShardConfig
from bertscale.data.build.cleaning.cleaner import Cleaner
from bertscale.data.build.cleaning.decontamination import TaskNgrams
from bertscale.data.dropped import describe_counts, example_lines
from bertscale.errors import UserError
from bertscale.readers.corpus import Document, FilePart, Tally, read_documents, split, text_bytes
from bertscale.readers.detect import detect
from bertscale.readers.inputs import InputFile

T = TypeVar("T")
_MOST_PLACES = 32  # of the input, at each of which some of the sample is read
_EXAMPLES_SHOWN = 3


def run_trial(config: ShardConfig, files: Sequence[InputFile], task_ngrams: TaskNgrams | None, trial_mb: float) -> str:
    tally = Tally()
    cleaner = Cleaner(config, task_ngrams, tally.dropped)
    parts = _spread_parts(config, files)
    sample = list(_read_starts(parts, int(trial_mb * 1e6), config, tally, cleaner.needs_fields))
    if not sample:
        raise UserError(f"The sample of {', '.join(config.input)} holds no text.")
    kept = cleaner.clean(sample)
    sample_bytes = sum(map(_size, sample))
    kept_bytes = sum(map(_size, kept))
    dropped = dict(sorted(tally.dropped.items()))
    lines = [
        f"trial       {sample_bytes / 1e6:,.1f} MB from {len(parts)} place(s) in the input; "
        "nothing is written, and duplicates are not looked for",
        f"documents   {tally.read:,} read, {len(kept):,} kept ({len(kept) / tally.read:.1%}), "
        f"with {kept_bytes / sample_bytes:.1%} of the text",
        f"dropped     {describe_counts(dropped)}",
    ]
    return "\n".join(lines + example_lines(cleaner.examples.first(_EXAMPLES_SHOWN), dropped, tally.read))


def _spread_parts(config: ShardConfig, files: Sequence[InputFile]) -> list[FilePart]:
    """Choose parts from all over the input. A file that cannot be entered in the middle is one part."""
    sources = detect(_evenly(files), config)
    total_bytes = sum(map(text_bytes, sources))
    part_bytes = total_bytes // _MOST_PLACES + 1
    return _evenly([part for source in sources for part in split(source, part_bytes, scan_bytes=total_bytes + 1)])


def _evenly(items: Sequence[T]) -> list[T]:
    count = min(len(items), _MOST_PLACES)
    return [items[index * len(items) // count] for index in range(count)]


def _read_starts(
    parts: Sequence[FilePart], budget: int, config: ShardConfig, tally: Tally, with_fields: bool
) -> Iterator[Document]:
    """Share `budget` bytes among the parts. Small ones come first, and pass on what they do not use."""
    for done, part in enumerate(sorted(parts, key=lambda part: text_bytes(part.source) / part.parts)):
        to_leave = budget - budget // (len(parts) - done)
        for document in read_documents([part], config, tally, with_fields):
            yield document
            budget -= _size(document)
            if budget <= to_leave:
                break


def _size(document: Document) -> int:
    return len(document.text.encode())
