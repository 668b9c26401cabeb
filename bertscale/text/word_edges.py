"""Where words begin among a text's tokens, for whole-word masks and for cutting long sentences."""

import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import tokenizers

# The first bytes of ideographs in UTF-8, as byte-level BPE spells them and as SentencePiece does.
_IDEOGRAPH_STARTS = (*"äåæçèé", *(f"<0x{byte:X}>" for byte in range(0xE4, 0xEA)))


class WordEdges(NamedTuple):
    """They say for each id whether a word always starts with it and, where no prefix tells, whether one ends."""

    starts: np.ndarray
    ends: np.ndarray | None

    def word_starts(self, ids: np.ndarray) -> np.ndarray:
        starts = self.starts[ids]
        starts[:1] = True
        if self.ends is not None:
            starts[1:] |= self.ends[ids[:-1]]
        return starts


def find_word_edges(backend: tokenizers.Tokenizer, tokens: Sequence[str]) -> WordEdges:
    prefix = getattr(backend.model, "continuing_subword_prefix", None)
    if prefix:
        return WordEdges(np.array([not token.startswith(prefix) or token == prefix for token in tokens]), None)
    added = backend.get_added_tokens_decoder()
    if suffix := getattr(backend.model, "end_of_word_suffix", None):  # as HerBERT's "</w>"
        is_added = np.isin(np.arange(len(tokens)), list(added))
        return WordEdges(is_added, is_added | [token.endswith(suffix) for token in tokens])
    # Byte-level BPE and SentencePiece keep the space before a word, but no space separates one from punctuation.
    starts = np.zeros(len(tokens), bool)
    ends = np.zeros(len(tokens), bool)
    for index, token in enumerate(tokens):
        text = backend.decode([index], skip_special_tokens=False) or " "
        is_part_of_ideograph = text[0] == "\ufffd" and token.startswith(_IDEOGRAPH_STARTS)
        starts[index] = index in added or token[0] == "▁" or _stands_alone(text[0]) or is_part_of_ideograph
        ends[index] = index in added or (_stands_alone(text[-1]) and text[-1] != " ")
    return WordEdges(starts, ends)


def _stands_alone(character: str) -> bool:
    """As in BERT's tokenizer, white space, a punctuation mark or an ideograph is no part of a longer word."""
    is_in_word = unicodedata.category(character)[0] in "LMN" or character == "\ufffd"  # some bytes of a character
    return not is_in_word or "\u4e00" <= character <= "\u9fff"
