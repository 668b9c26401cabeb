"""`bertscale vocab`: train a vocabulary on a sample of a corpus, or append words to one that exists."""

import heapq
import logging
from collections.abc import Iterable
from pathlib import Path

from bertscale import storage
from bertscale.config.corpus import VocabConfig
from bertscale.errors import UserError
from bertscale.files import atomic, require_empty
from bertscale.readers.corpus import Document, FilePart, Tally, read_documents
from bertscale.readers.detect import detect
from bertscale.readers.inputs import find_inputs
from bertscale.readers.word_list import read_word_list
from bertscale.text.tokenizer import load_tokenizer
from bertscale.text.wordpiece_training import train_wordpiece

log = logging.getLogger(__name__)

_BYTES_TO_HOLD_A_DOCUMENT = 200


def train_vocab(config: VocabConfig) -> str:
    if storage.is_remote(config.output):
        raise UserError(f"output={config.output}: a vocabulary is small, and is written to a local folder.")
    output = Path(config.output)
    require_empty(output)
    if config.base and config.add:
        base = load_tokenizer(config.base)
        tokenizer = base.with_words(_read_words(config.add, config.encoding))
        result = f"Added {tokenizer.size - base.size:,} tokens to the {base.size:,} of {config.base}"
    else:
        tokenizer = train_wordpiece(_sample_corpus(config), config)
        result = f"Trained a vocabulary of {tokenizer.size:,} tokens"
    with atomic(output) as partial:
        tokenizer.save(partial)
    return f"{result}: {output}"


def _read_words(location: str, encoding: str) -> list[str]:
    if not storage.stat(location).is_file:
        raise UserError(f"add={location} is not a file.")
    words = read_word_list(location, encoding)
    if not words:
        raise UserError(f"add={location} is empty. It should hold one word per line.")
    return words


def _sample_corpus(config: VocabConfig) -> list[bytes]:
    tally = Tally()
    file_parts = [FilePart(source) for source in detect(find_inputs(config.input or []), config)]
    sample = _sample(read_documents(file_parts, config, tally), int(config.sample_mb * 1e6))
    for fault in tally.faults:
        log.warning("Skipped %s.", fault)
    if not sample:
        raise UserError(f"The input {', '.join(config.input or [])} holds no text.")
    dropped = "".join(f", {count:,} dropped as {reason}" for reason, count in tally.dropped.items())
    megabytes = sum(map(len, sample)) / 1e6
    log.info(f"Read {tally.read:,} documents{dropped}. Training on {len(sample):,} distinct ones, {megabytes:.1f} MB.")
    return sample


def _sample(documents: Iterable[Document], budget: int) -> list[bytes]:
    """Keep the distinct documents with the lowest keys that fit in `budget` bytes, whatever order they come in."""
    texts: dict[int, bytes] = {}
    highest_first: list[int] = []
    size = 0
    cutoff = 1 << 128  # no key from here on can be in the sample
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
