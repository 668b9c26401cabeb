"""Learning the merges of byte-level BPE, which are the same for the same word counts."""

import json
import sys
from collections.abc import Iterator, Mapping

import tokenizers
from tokenizers import models, pre_tokenizers
from tokenizers.trainers import BpeTrainer

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())  # the character that stands for each byte in a token

_LONGEST_TOKEN = 64  # bytes
_CHUNK_BYTES = 4000


def learn_merges(words: Mapping[str, int], count: int, min_frequency: int) -> list[tuple[str, str]]:
    """Return up to `count` merges, the most frequent first.

    The trainer breaks ties by id. Every byte has its id before it starts, so no order of a hash table can show.
    """
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    trainer = BpeTrainer(
        vocab_size=len(BYTES) + count,
        min_frequency=min_frequency,
        initial_alphabet=BYTES,
        max_token_length=_LONGEST_TOKEN,
        show_progress=sys.stderr.isatty(),
    )
    backend.train_from_iterator(_repeated(words), trainer)
    return [(left, right) for left, right in json.loads(backend.to_str())["model"]["merges"]]


def merged_tokens(merges: list[tuple[str, str]]) -> list[str]:
    return list(dict.fromkeys(left + right for left, right in merges))


def _repeated(words: Mapping[str, int]) -> Iterator[str]:
    """Yield each word as often as it was counted, since the trainer takes only text."""
    for word, count in words.items():
        at_once = _CHUNK_BYTES // len(word)
        for done in range(0, count, at_once):
            yield f"{word} " * min(at_once, count - done)
