"""Made-up shards, on which `plan` and `check` work before a corpus has been sharded."""

from pathlib import Path

import numpy as np

from bertscale.data.examples import Examples
from bertscale.data.masking import mask
from bertscale.data.shards import write_shards
from bertscale.pretrain.batches import PAPER_MASK_RATE
from bertscale.text.tokenizer import Tokenizer, wordpiece

_SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def synthetic_tokenizer(size: int) -> Tokenizer:
    words = [f"w{number}" for number in range(size - len(_SPECIAL_TOKENS))]
    return wordpiece([*_SPECIAL_TOKENS, *words], {})


def synthetic_examples(tokenizer: Tokenizer, lengths: np.ndarray) -> Examples:
    """Make masked pairs of these lengths, from 5 up. Their ids follow Zipf's law, as those of real text do."""
    rng = np.random.default_rng(0)
    offsets = np.concatenate([[0], np.cumsum(lengths)])
    first_length = (lengths + 1) // 2
    ranks = len(tokenizer.ordinary_ids) ** rng.random(offsets[-1])
    ids = tokenizer.ordinary_ids[ranks.astype(int) - 1].astype(np.int32)
    ids[offsets[:-1]] = tokenizer.cls_id
    for nth in range(tokenizer.frame.separators):
        ids[offsets[:-1] + first_length - 1 + nth] = tokenizer.sep_id
    ids[offsets[1:] - 1] = tokenizer.sep_id
    unmasked = Examples(
        input_ids=ids,
        offsets=offsets,
        first_length=first_length,
        masked_positions=np.zeros(0, np.int32),
        masked_labels=np.zeros(0, np.int32),
        masked_offsets=np.zeros_like(offsets),
        next_sentence_label=rng.integers(2, size=len(lengths)),
    )
    seeds = rng.integers(2**63, size=len(lengths)).astype(np.uint64)
    return mask(unmasked, seeds, tokenizer, PAPER_MASK_RATE, "token")


def write_synthetic_shards(folder: Path, tokenizer: Tokenizer, lengths: np.ndarray) -> str:
    """Write training examples of these lengths, and return the folder as `data=` takes it."""
    write_shards(folder, tokenizer, int(lengths.max()), [synthetic_examples(tokenizer, lengths)], [])
    return str(folder)
