"""The text that a vocabulary is trained on: a bounded sample of one corpus, or of several by their shares.

A sample depends on the distinct documents alone, not on their order or format. Texts are held as UTF-8, which takes the
least memory, and sizes are in bytes.
"""

import hashlib
import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

_BYTES_TO_HOLD_A_DOCUMENT = 200
_NUM_KEYS = 1 << 128


@dataclass(frozen=True)
class CorpusSample:
    texts: list[bytes]  # in the order of their keys, so that any first few are a fair sample too
    corpus_size: float  # of all the distinct documents; an estimate, unless all were kept

    @property
    def size(self) -> int:
        return sum(map(len, self.texts))

    def within(self, budget: float) -> Self:
        """Keep the first texts, up to the one that fills the budget."""
        held_before = itertools.accumulate(map(_memory, self.texts), initial=0)
        return replace(
            self, texts=[text for text, held in zip(self.texts, held_before, strict=False) if held <= budget]
        )

    def fill(self, size: int) -> Iterator[bytes]:
        """Yield `size` bytes of text, going round as often as that takes. A repeat takes no more memory."""
        for text in itertools.cycle(self.texts):
            if len(text) > size:
                if size:
                    yield text[:size].decode(errors="ignore").encode()  # the cut may fall inside a character
                return
            yield text
            size -= len(text)


def sample_corpus(documents: Iterable[str], budget: int) -> CorpusSample:
    """Keep the distinct documents with the lowest keys that fit in `budget` bytes."""
    texts: dict[int, bytes] = {}
    highest_first: list[int] = []
    held = 0
    cutoff = _NUM_KEYS  # no key from here on can be in the sample
    for document in documents:
        text = document.encode()
        key = int.from_bytes(hashlib.sha256(text).digest()[:16])
        if key < cutoff and key not in texts:
            texts[key] = text
            heapq.heappush(highest_first, -key)
            held += _memory(texts[key])
            while held > budget and len(texts) > 1:
                cutoff = -heapq.heappop(highest_first)
                held -= _memory(texts.pop(cutoff))
    kept = [texts[key] for key in sorted(texts)]
    return CorpusSample(kept, corpus_size=sum(map(len, kept)) * _NUM_KEYS / cutoff)  # keys are spread evenly


def mix(samples: Mapping[str, CorpusSample], shares: Mapping[str, float], budget: int) -> dict[str, list[bytes]]:
    """Give each corpus its share of the budget, or of all the text if that is less. A small corpus is repeated."""
    total = min(budget, sum(sample.corpus_size for name, sample in samples.items() if shares[name]))
    return {name: list(sample.fill(round(shares[name] * total))) for name, sample in samples.items()}


def _memory(text: bytes) -> int:
    return max(len(text), _BYTES_TO_HOLD_A_DOCUMENT)
