"""Training a WordPiece vocabulary that is the same, byte for byte, for the same documents."""

import logging
import sys
from collections import Counter
from collections.abc import Iterator

import numpy as np
import tokenizers
from tokenizers.trainers import WordPieceTrainer

from bertscale.config.corpus import VocabConfig
from bertscale.text.normalization import wordpiece_normalizer
from bertscale.text.tokenizer import SPECIAL_NAMES, Tokenizer, wordpiece

log = logging.getLogger(__name__)

_SPECIALS = [names[0] for names in SPECIAL_NAMES.values()]
_CHUNK_CHARS = 4000


def train_wordpiece(sample: list[bytes], config: VocabConfig) -> Tokenizer:
    """Train on documents that are held as UTF-8, which takes the least memory."""
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    backend.normalizer = wordpiece_normalizer(config)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    alphabet = _alphabet(sample, backend, room=(config.size - len(_SPECIALS)) * 3 // 4)
    characters = [token for token in alphabet if len(token) == 1]
    # The trainer numbers characters in the order of a hash table, and breaks ties by number. Passing them as special
    # tokens fixes their numbers; `wordpiece` below makes them ordinary again.
    trainer = WordPieceTrainer(
        vocab_size=config.size,
        min_frequency=config.min_frequency,
        special_tokens=_SPECIALS + alphabet,
        initial_alphabet=characters,
        limit_alphabet=len(characters),
        show_progress=sys.stderr.isatty(),
    )
    backend.train_from_iterator(_chunks(sample), trainer)
    vocab = backend.get_vocab(with_added_tokens=False)
    tokenizer = wordpiece(sorted(vocab, key=vocab.__getitem__), {})
    tokenizer.backend.normalizer = backend.normalizer
    return tokenizer


def _chunks(sample: list[bytes]) -> Iterator[str]:
    """Yield short runs of whole words, since the trainer needs some fifty bytes for each byte of the texts it holds."""
    for data in sample:
        text = data.decode().replace("\n", " ")
        start = 0
        while start < len(text):
            end = start + _CHUNK_CHARS
            last_space = text.rfind(" ", start, end)
            if end < len(text) and last_space >= 0:
                end = last_space + 1
            yield text[start:end]
            start = end


def _alphabet(sample: list[bytes], backend: tokenizers.Tokenizer, room: int) -> list[str]:
    """Return the most frequent characters, each with its ## form if it can continue a word, up to `room` tokens."""
    raw = np.zeros(sys.maxunicode + 1, np.int64)
    reads_neighbours = isinstance(backend.normalizer, tokenizers.normalizers.Sequence)  # as composing an accent does
    for chunk in _chunks(sample):
        if reads_neighbours and not chunk.isascii():
            chunk = backend.normalizer.normalize_str(chunk)
        np.add.at(raw, np.frombuffer(chunk.encode("utf-32-le"), np.uint32), 1)
    counts: Counter[str] = Counter()
    for point in np.flatnonzero(raw).tolist():
        for character in "".join(backend.normalizer.normalize_str(chr(point)).split()):
            counts[character] += int(raw[point])
    tokens: list[str] = []
    lost = 0
    for character in sorted(counts, key=lambda c: (-counts[c], c)):
        after_a_letter = backend.normalizer.normalize_str(f"a{character}")
        continues_word = len(backend.pre_tokenizer.pre_tokenize_str(after_a_letter)) == 1
        if len(tokens) + 2 <= room:
            tokens += [character, f"##{character}"] if continues_word else [character]
        else:
            lost += counts[character]
    if lost > counts.total() / 1000:
        log.warning(f"{lost / counts.total():.1%} of the characters have no room and will be [UNK]. Raise size=.")
    return sorted(tokens, key=lambda token: (len(token), token))
