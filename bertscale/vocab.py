"""`bertscale vocab`: train a vocabulary on a corpus or a mixture of corpora, or append words to one that exists."""

import logging
from collections.abc import Mapping, Sequence

from bertscale import storage
from bertscale.config.corpus import VocabConfig
from bertscale.config.mixture import shares_of
from bertscale.errors import UserError
from bertscale.files import atomic, require_empty
from bertscale.readers.corpus import FilePart, Tally, read_documents
from bertscale.readers.detect import detect
from bertscale.readers.inputs import InputFile, find_inputs
from bertscale.readers.sampling import CorpusSample, mix, sample_corpus
from bertscale.readers.word_list import read_word_list
from bertscale.storage.local_copies import publishing, require_empty_if_remote
from bertscale.text.encoding import CorpusEncoder
from bertscale.text.tokenizer import Tokenizer, load_tokenizer
from bertscale.text.wordpiece_training import train_wordpiece

log = logging.getLogger(__name__)

_MEASURED_BYTES = 500_000  # of each set, for its tokens per word


def train_vocab(config: VocabConfig) -> str:
    require_empty_if_remote(config.output)
    with publishing(config.output) as output:
        require_empty(output)
        tokenizer, summary = _make_tokenizer(config)
        with atomic(output) as partial:
            tokenizer.save(partial)
    return summary


def _make_tokenizer(config: VocabConfig) -> tuple[Tokenizer, str]:
    """Return the tokenizer, and what to tell the user of it."""
    if config.base and config.add:
        base = load_tokenizer(config.base)
        tokenizer = base.with_words(_read_words(config.add, config.encoding))
        added = tokenizer.size - base.size
        return tokenizer, f"Added {added:,} tokens to the {base.size:,} of {config.base}: {config.output}"
    if config.input:
        tokenizer = train_wordpiece(_sample_input(config.input, config), config)
        table = []
    else:
        samples = _sample_sets(config)
        shares = _shares(config, samples)
        texts = mix(samples, shares, config.sample_bytes)
        tokenizer = train_wordpiece([text for part in texts.values() for text in part], config)
        table = _table(tokenizer, samples, shares, texts)
    return tokenizer, "\n".join([f"Trained a vocabulary of {tokenizer.size:,} tokens: {config.output}", *table])


def _read_words(location: str, encoding: str) -> list[str]:
    if not storage.stat(location).is_file:
        raise UserError(f"add={location} is not a file.")
    words = read_word_list(location, encoding)
    if not words:
        raise UserError(f"add={location} is empty. It should hold one word per line.")
    return words


def _sample_input(patterns: Sequence[str], config: VocabConfig) -> list[bytes]:
    sample, read = _read_sample(find_inputs(patterns), config, f"The input {', '.join(patterns)}")
    log.info(f"Read {read}. Training on {len(sample.texts):,} distinct ones, {sample.size / 1e6:.1f} MB.")
    return sample.texts


def _sample_sets(config: VocabConfig) -> dict[str, CorpusSample]:
    """Read each set once. Shares only fall as more sets are read, so no more is kept of one than its share so far."""
    files = {name: find_inputs(config.mixture[name].data or []) for name in sorted(config.mixture)}
    samples: dict[str, CorpusSample] = {}
    for name in files:
        samples[name], read = _read_sample(files[name], config, f"mixture.{name}.data")
        log.info(f"{name}: read {read}.")
        for earlier, share in _shares(config, samples).items():
            samples[earlier] = samples[earlier].within(max(share * config.sample_bytes, _MEASURED_BYTES))
    return samples


def _shares(config: VocabConfig, samples: Mapping[str, CorpusSample]) -> dict[str, float]:
    sizes = {name: sample.corpus_size for name, sample in samples.items()}
    return shares_of(sizes, config.mixture, config.mixture_exponent)


def _read_sample(files: Sequence[InputFile], config: VocabConfig, subject: str) -> tuple[CorpusSample, str]:
    """Return a sample of the files, and words for what was read. `subject` names the files in a refusal."""
    tally = Tally()
    file_parts = [FilePart(source) for source in detect(files, config)]
    sample = sample_corpus(read_documents(file_parts, config, tally), config.sample_bytes)
    for fault in tally.faults:
        log.warning("Skipped %s.", fault)
    if not sample.texts:
        raise UserError(f"{subject} holds no text.")
    dropped = "".join(f", {count:,} dropped as {reason}" for reason, count in tally.dropped.items())
    return sample, f"{tally.read:,} documents{dropped}"


def _table(
    tokenizer: Tokenizer, samples: dict[str, CorpusSample], shares: dict[str, float], texts: dict[str, list[bytes]]
) -> list[str]:
    """Return the lines of a table of what each set gave to the training `texts`, and how the tokenizer suits it."""
    encoder = CorpusEncoder(tokenizer)
    width = max(map(len, ["set", *samples]))
    table = [f"{'set':<{width}}   share  MB of text  times read  tokens per word  characters per token   [UNK]"]
    for name, sample in samples.items():
        times_read = sum(map(len, texts[name])) / sample.corpus_size
        measured = sample.fill(min(sample.size, _MEASURED_BYTES))
        lines = [line for text in measured for line in text.decode().split("\n")]
        ids, _, words = encoder.encode(lines)
        tokens = max(len(ids), 1)
        table.append(
            f"{name:<{width}}  {shares[name]:6.1%}  {sample.corpus_size / 1e6:10,.2f}  {times_read:10,.2f}  "
            f"{len(ids) / words.sum():15.2f}  {sum(map(len, lines)) / tokens:20.2f}  "
            f"{(ids == tokenizer.unk_id).sum() / tokens:6.1%}"
        )
    return table
