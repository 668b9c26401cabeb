"""`bertscale vocab`: a WordPiece vocabulary that is the same, byte for byte, for the same documents."""

import heapq
import logging
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers.trainers import WordPieceTrainer

from bertscale import storage
from bertscale.config.corpus import VocabConfig
from bertscale.errors import UserError
from bertscale.files import atomic, require_empty
from bertscale.readers.corpus import Document, FilePart, Tally, read_documents
from bertscale.readers.detect import detect
from bertscale.readers.inputs import find_inputs
from bertscale.text.tokenizer import SPECIAL_NAMES, Tokenizer, load_tokenizer, wordpiece

log = logging.getLogger(__name__)

_SPECIALS = [names[0] for names in SPECIAL_NAMES.values()]
_BYTES_TO_HOLD_A_DOCUMENT = 200
_CHUNK_CHARS = 4000


def train_vocab(config: VocabConfig) -> str:
    if storage.is_remote(config.output):
        raise UserError(f"output={config.output}: a vocabulary is small, and is written to a local folder.")
    output = Path(config.output)
    require_empty(output)
    if config.base and config.add:
        base = load_tokenizer(config.base)
        tokenizer = base.with_words(_read_words(config.add))
        result = f"Added {tokenizer.size - base.size:,} tokens to the {base.size:,} of {config.base}"
    else:
        tokenizer = _train(_sample_corpus(config), config)
        result = f"Trained a vocabulary of {tokenizer.size:,} tokens"
    with atomic(output) as partial:
        tokenizer.save(partial)
    return f"{result}: {output}"


def _read_words(location: str) -> list[str]:
    if not storage.stat(location).is_file:
        raise UserError(f"add={location} is not a file.")
    try:
        words = [
            word for line in storage.read_bytes(location).decode("utf-8-sig").splitlines() if (word := line.strip())
        ]
    except UnicodeError as error:
        raise UserError(f"add={location} is not UTF-8. Save it as that.") from error
    if not words:
        raise UserError(f"add={location} is empty. It should hold one word a line.")
    return words


def _sample_corpus(config: VocabConfig) -> list[bytes]:
    tally = Tally()
    pieces = [FilePart(source) for source in detect(find_inputs(config.input or []), config)]
    sample = _sample(read_documents(pieces, config, tally), int(config.sample_mb * 1e6))
    for fault in tally.faults:
        log.warning("Skipped %s.", fault)
    if not sample:
        raise UserError(f"The input {', '.join(config.input or [])} holds no text.")
    dropped = "".join(f", {count:,} dropped as {reason}" for reason, count in tally.dropped.items())
    megabytes = sum(map(len, sample)) / 1e6
    log.info(f"Read {tally.read:,} documents{dropped}. Training on {len(sample):,} distinct ones, {megabytes:.1f} MB.")
    return sample


def _sample(documents: Iterable[Document], budget: int) -> list[bytes]:
    """The distinct documents with the lowest keys that fit in `budget` bytes, whatever order they come in."""
    texts: dict[int, bytes] = {}
    highest_first: list[int] = []
    size, cutoff = 0, 1 << 128
    for document in documents:
        key = int.from_bytes(document.key)
        if key < cutoff and key not in texts:
            texts[key] = document.text.encode()
            heapq.heappush(highest_first, -key)
            size += max(len(texts[key]), _BYTES_TO_HOLD_A_DOCUMENT)
            while size > budget and len(texts) > 1:
                cutoff = -heapq.heappop(highest_first)
                size -= max(len(texts.pop(cutoff)), _BYTES_TO_HOLD_A_DOCUMENT)
    return list(texts.values())


def _train(sample: list[bytes], config: VocabConfig) -> Tokenizer:
    settings = {"do_lower_case": config.lowercase, "strip_accents": config.strip_accents}
    template = wordpiece(_SPECIALS, settings).backend
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    backend.normalizer, backend.pre_tokenizer = template.normalizer, template.pre_tokenizer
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
    if len(vocab) < config.size:
        log.warning(f"The corpus is too small to fill size={config.size}: it gave {len(vocab):,} tokens.")
    return wordpiece(sorted(vocab, key=vocab.__getitem__), settings)


def _chunks(sample: list[bytes]) -> Iterator[str]:
    """Short runs of whole words, since the trainer needs some fifty bytes for each byte of the texts it holds."""
    for data in sample:
        text, start = data.decode().replace("\n", " "), 0
        while start < len(text):
            end = start + _CHUNK_CHARS
            end = end if end >= len(text) else text.rfind(" ", start, end) + 1 or end
            yield text[start:end]
            start = end


def _alphabet(sample: list[bytes], backend: tokenizers.Tokenizer, room: int) -> list[str]:
    """The most frequent characters, each with its ## form if it can continue a word, up to `room` tokens."""
    raw = np.zeros(sys.maxunicode + 1, np.int64)
    for chunk in _chunks(sample):
        np.add.at(raw, np.frombuffer(chunk.encode("utf-32-le"), np.uint32), 1)
    counts: Counter[str] = Counter()
    for point in np.flatnonzero(raw).tolist():
        for character in "".join(backend.normalizer.normalize_str(chr(point)).split()):
            counts[character] += int(raw[point])
    tokens: list[str] = []
    lost = 0
    for character in sorted(counts, key=lambda c: (-counts[c], c)):
        joins = len(backend.pre_tokenizer.pre_tokenize_str(backend.normalizer.normalize_str(f"a{character}"))) == 1
        if len(tokens) + 2 <= room:
            tokens += [character, f"##{character}"] if joins else [character]
        else:
            lost += counts[character]
    if lost > counts.total() / 1000:
        log.warning(f"{lost / counts.total():.1%} of the characters have no room and will be [UNK]. Raise size=.")
    return sorted(tokens, key=lambda token: (len(token), token))
