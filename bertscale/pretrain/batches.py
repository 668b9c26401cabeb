"""Stored pretraining examples as the model's micro-batches."""

from collections.abc import Callable, Sequence

import numpy as np

from bertscale.data.examples import Examples
from bertscale.data.masking import mask
from bertscale.data.mixture import MixtureStream
from bertscale.data.randomness import draw
from bertscale.model.packing import as_long, pack
from bertscale.model.pretraining import PretrainingBatch
from bertscale.text.tokenizer import Tokenizer

PAPER_MASK_RATE = 0.15


def collate(examples: Examples, next_sentence: bool, has_segments: bool = True) -> PretrainingBatch:
    masked = examples.masked_indices
    is_output = np.zeros(len(examples.input_ids), bool)
    is_output[examples.offsets[:-1]] = True  # [CLS]
    is_output[masked] = True
    output_indices = np.flatnonzero(is_output)
    first_length = examples.first_length if has_segments else examples.lengths
    return PretrainingBatch(
        tokens=pack(examples.input_ids, examples.offsets, first_length, output_indices),
        masked=as_long(output_indices.searchsorted(masked)),
        masked_labels=as_long(examples.masked_labels),
        next_sentence_label=as_long(examples.next_sentence_label) if next_sentence else None,
    )


def training_loader(
    stream: MixtureStream, seed: Sequence[int], masks: str, rate: float, next_sentence: bool, tokenizer: Tokenizer
) -> Callable[[int, int], PretrainingBatch]:
    """Return a function that loads the examples from `start` to `stop` of the stream.

    Fresh masks depend on the seed and the position alone, so neither a restart nor the ranks change them.
    """
    mask_seed = np.random.SeedSequence(seed).generate_state(1, np.uint64)

    def load(start: int, stop: int) -> PretrainingBatch:
        examples, tokens_by_set = stream.read(start, stop)
        if masks != "stored":
            examples = mask(examples, draw(mask_seed, np.arange(start, stop)), tokenizer, rate, masks)
        return collate(examples, next_sentence, tokenizer.frame.has_segments)._replace(tokens_by_set=tokens_by_set)

    return load
