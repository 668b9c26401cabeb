"""The words of many texts at once, as the Gopher rules count them.

The paper does not say what a word is. These are close to the tokens of spaCy, on which datatrove's filters work, so
that thresholds carry over: case matters, and punctuation makes tokens of its own, except in "3.5", "U.S." or "'s".
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from bertscale.text.ngrams import code_points_in, hash_spans, mix
from bertscale.text.ragged import offsets_of
from bertscale.text.scripts import UNSPACED

# The kind of a character in a script without spaces is _LETTER plus the usual length of its words.
_SPACE, _SYMBOL, _BEFORE_DIGIT, _APOSTROPHE, _JOINER, _DIGIT, _LETTER = range(7)
_MARKS_IN_WORDS = {_BEFORE_DIGIT: ",:/\N{EN DASH}", _APOSTROPHE: "'\N{RIGHT SINGLE QUOTATION MARK}", _JOINER: "._@&"}


@dataclass(frozen=True)
class Words:
    """Text `i` has the tokens from `offsets[i]` to `offsets[i + 1]`. The other arrays have an entry for each token."""

    texts: Sequence[str]
    offsets: np.ndarray
    owners: np.ndarray  # the text that it is in
    starts: np.ndarray  # in characters, through all the texts
    lengths: np.ndarray
    hashes: np.ndarray
    is_word: np.ndarray  # rather than punctuation
    has_letter: np.ndarray

    @classmethod
    def of(cls, texts: Sequence[str]) -> Self:
        joined = " ".join(["", *texts, ""])
        code_points = np.frombuffer(joined.encode("utf-32-le"), np.uint32)
        kinds = _kind_table().take(code_points, mode="clip")
        is_visible = kinds != _SPACE
        continues = _continues_token(code_points, kinds)
        starts = np.flatnonzero(is_visible & ~continues)
        lasts = np.flatnonzero(is_visible[:-1] & ~continues[1:])
        token_kinds = np.maximum.reduceat(kinds, starts)
        offsets = np.searchsorted(starts, offsets_of(np.array([len(text) + 1 for text in texts])))
        return cls(
            texts=texts,
            offsets=offsets,
            owners=np.repeat(np.arange(len(texts)), np.diff(offsets)),
            starts=starts,
            lengths=lasts + 1 - starts,
            hashes=hash_spans(code_points * is_visible, starts),
            is_word=token_kinds >= _DIGIT,
            has_letter=token_kinds >= _LETTER,
        )

    @functools.cached_property
    def lines(self) -> list[list[str]]:
        return [text.split("\n") for text in self.texts]

    def sum_by_text(self, values: np.ndarray) -> np.ndarray:
        """Add up a value that each token has."""
        return np.diff(offsets_of(values)[self.offsets])


def _continues_token(code_points: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Mark each character that is in the same token as the one before it."""
    is_alphanumeric = kinds >= _DIGIT
    is_between = np.zeros(len(kinds), bool)
    is_between[1:-1] = is_alphanumeric[:-2] & is_alphanumeric[2:]
    in_word = is_alphanumeric | (is_between & (kinds >= _APOSTROPHE))
    in_word[:-1] |= is_between[:-1] & (kinds[:-1] == _BEFORE_DIGIT) & (kinds[1:] == _DIGIT)
    in_word[1:-1] |= (code_points[1:-1] == ord("-")) & (kinds[:-2] == _LETTER) & (kinds[2:] == _DIGIT)  # "mid-1990s"
    in_word[2:] |= (code_points[2:] == ord(".")) & (kinds[1:-1] == _LETTER) & ~is_alphanumeric[:-2]  # an initial
    repeats_mark = (code_points[1:] == code_points[:-1]) & (kinds[1:] != _SPACE)  # as in "..."
    continues = np.zeros(len(kinds), bool)
    continues[1:] = (in_word[1:] & in_word[:-1] & (kinds[1:] != _APOSTROPHE)) | repeats_mark
    continues[_unspaced_word_starts(code_points, kinds)] = False
    return continues


def _unspaced_word_starts(code_points: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """Cut text that has no spaces into pieces of the usual length of a word, with no dictionary.

    A piece starts at a character whose hash is the lowest of the last k, which one in k is. So a passage is cut in the
    same places wherever it stands, and its repeats are found.
    """
    positions = np.flatnonzero(kinds > _LETTER)
    word_lengths = kinds[positions] - _LETTER
    hashes = mix(code_points[positions].astype(np.uint64))
    is_lowest = np.ones(len(positions), bool)
    for back in range(1, max(UNSPACED)):
        earlier = mix(code_points[np.maximum(positions - back, 0)].astype(np.uint64))
        is_lowest &= (hashes <= earlier) | (word_lengths <= back)
    return positions[is_lowest]


@functools.cache
def _kind_table() -> np.ndarray:
    is_letter = code_points_in(r"\pL\pM\x{AD}\x{200C}\x{200D}")  # with the soft hyphen and the joiners
    kinds = np.where(is_letter, _LETTER, _SYMBOL).astype(np.uint8)
    kinds[code_points_in(r"\pN")] = _DIGIT
    for kind, marks in _MARKS_IN_WORDS.items():
        kinds[list(map(ord, marks))] = kind
    kinds[code_points_in(r"\pZ\pC") & ~is_letter] = _SPACE
    for word_length, scripts in UNSPACED.items():
        kinds[code_points_in(scripts) & is_letter] = _LETTER + word_length
    return kinds
