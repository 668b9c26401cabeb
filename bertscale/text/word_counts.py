"""The words of a sample with their counts, which is all that BPE and Unigram learn from."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import tokenizers

_RUNS = re.compile(rb"\s*\S+|\s+")  # text without white space, and the white space before it
_DISTINCT_BYTES = 8_000_000  # training needs about a hundred bytes of memory for each
_LONGEST_RUN = 2_000  # characters
_LONGEST_WORD = 256  # bytes; each merge takes time in proportion to the length of the words that it is in


def count_words(sample: Iterable[bytes], backend: tokenizers.Tokenizer) -> Counter[str]:
    """Count the words that a byte-level `backend` cuts the sample into. They are spelled as its tokens are."""
    runs = Counter[bytes]()
    for text in sample:
        runs.update(_runs(text))
    words = Counter[str]()
    for run, count in _thinned(runs, _DISTINCT_BYTES):
        for word, _ in backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(run.decode())):
            for start in range(0, len(word), _LONGEST_WORD):
                words[word[start : start + _LONGEST_WORD]] += count
    return words


def _runs(text: bytes) -> list[bytes]:
    runs = _RUNS.findall(text)
    if max(map(len, runs), default=0) <= _LONGEST_RUN:
        return runs
    decoded = map(bytes.decode, runs)
    return [run[at : at + _LONGEST_RUN].encode() for run in decoded for at in range(0, len(run), _LONGEST_RUN)]


def _thinned(runs: Counter[bytes], budget: int) -> Iterator[tuple[bytes, int]]:
    """Yield runs of at most `budget` bytes in all, with counts that stand for the runs that were left out too.

    In a language without spaces nearly every run is distinct. A run that is rarer than some threshold is kept with a
    chance of count / threshold, and then counts as the threshold. So no language loses weight to another.
    """
    counts = np.fromiter(runs.values(), np.int64, len(runs))
    sizes = np.fromiter(map(len, runs), np.int64, len(runs))
    draws = np.fromiter(map(_draw, runs), np.float64, len(runs))
    threshold = 1
    while sizes[draws * threshold < counts].sum() > budget:
        threshold += 1 + threshold // 8
    for (run, count), is_kept in zip(runs.items(), draws * threshold < counts, strict=True):
        if is_kept:
            yield run, max(count, threshold)


def _draw(run: bytes) -> float:
    """Return a number from 0 up to 1 that depends on the run alone."""
    return int.from_bytes(hashlib.blake2b(run, digest_size=4).digest()) / 2**32
