"""Hashes of the words and the word n-grams of many texts at once, for comparing texts whatever their tokenizer.

A word is a run of letters and digits with their combining marks. In a script that is written without spaces, each
character is a word. Case, punctuation, invisible characters and the Unicode normal form make no difference. What each
character is comes from Arrow's tables rather than Python's, so one version of pyarrow gives the same hashes everywhere.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bertscale.text.ragged import offsets_of, ranges

_SEPARATOR, _LETTER, _UNSPACED, _MARK, _INVISIBLE = range(5)
_UNSPACED_SCRIPTS = ("Han", "Hiragana", "Katakana", "Bopomofo", "Yi", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan")
_CODE_POINTS = 0x34000  # no letter lies beyond
_BLOCK_WORDS = 8192  # hashed at once, which keeps the arrays in the processor's cache
_BASE = 0x9E3779B97F4A7C15  # of the polynomials; it is odd, so it has an inverse modulo 2**64


class Hashes(NamedTuple):
    """Text `i` has `values[offsets[i] : offsets[i + 1]]`, in the order of the text and with repeats."""

    values: np.ndarray  # uint64, with every bit well mixed
    offsets: np.ndarray  # (texts + 1,)


def word_hashes(texts: Sequence[str]) -> Hashes:
    """Hash every word of every text."""
    normalized = _decompose(texts)
    text_starts = offsets_of(pc.utf8_length(normalized).to_numpy() + 1)
    joined = " ".join(["", *normalized.to_pylist()])  # each text has a separator before it
    code_points = np.frombuffer(joined.encode("utf-32-le"), np.uint32)
    kind_of, letter_of = _character_tables()
    kinds = kind_of.take(code_points, mode="clip")
    letters = letter_of.take(code_points, mode="clip")

    invisible = np.flatnonzero(kinds == _INVISIBLE)
    if len(invisible):
        kinds = np.delete(kinds, invisible)
        letters = np.delete(letters, invisible)
        text_starts -= np.searchsorted(invisible, text_starts)

    marks = np.flatnonzero(kinds == _MARK)
    bases = np.maximum.accumulate(np.where(kinds[marks - 1] == _MARK, 0, marks - 1))
    kinds[marks] = kinds[bases]
    letters[marks[kinds[marks] == _SEPARATOR]] = 0

    starts_word = kinds == _UNSPACED
    starts_word[1:] |= (kinds[1:] == _LETTER) & (kinds[:-1] != _LETTER)
    starts_word[marks] = False
    word_starts = np.flatnonzero(starts_word)
    return Hashes(hash_spans(letters, word_starts), np.searchsorted(word_starts, text_starts))


def ngram_hashes(words: Hashes, n: int) -> Hashes:
    """Hash every run of `n` words within a text. A text of fewer words has none."""
    counts = np.maximum(np.diff(words.offsets) - (n - 1), 0)
    windows = max(len(words.values) - (n - 1), 0)
    sums = np.zeros(windows, np.uint64)
    for position in range(n):
        sums *= np.uint64(_BASE)
        sums += words.values[position : position + windows]
    return Hashes(mix(sums[ranges(words.offsets[:-1], counts)]), offsets_of(counts))


def hash_rows(values: np.ndarray) -> np.ndarray:
    """Hash the unsigned integers along the last axis into one uint64."""
    sums = np.zeros(values.shape[:-1], np.uint64)
    for column in np.moveaxis(values, -1, 0):
        sums *= np.uint64(_BASE)
        sums += column
    return mix(sums)


def hash_spans(letters: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Take the letters from each start to the next as a polynomial's coefficients. A separator adds nothing."""
    bounds = np.append(starts, len(letters))
    sums = np.empty(len(starts), np.uint64)
    for first in range(0, len(starts), _BLOCK_WORDS):
        block = bounds[first : first + _BLOCK_WORDS + 1]
        local_starts = block[:-1] - block[0]
        length = int(block[-1] - block[0])
        powers, inverse_powers = _powers(length.bit_length())
        terms = letters[block[0] : block[-1]] * powers[:length]
        sums[first : first + _BLOCK_WORDS] = np.add.reduceat(terms, local_starts) * inverse_powers[local_starts]
    return mix(sums)


def _decompose(texts: Sequence[str]) -> pa.Array:
    """Normalize to NFKD between full stops. Arrow skips a string that is all ASCII, as most such pieces are."""
    pieces = pc.split_pattern(pa.array(texts, pa.large_string()), ".")
    normalized = pa.ListArray.from_arrays(pieces.offsets, pc.utf8_normalize(pieces.values, "NFKD"))
    return pc.binary_join(normalized, pa.scalar(".", pa.large_string()))


@functools.lru_cache(maxsize=4)
def _powers(bits: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the first `2**bits` powers of the base, and of its inverse."""
    powers = np.cumprod(np.full(1 << bits, _BASE, np.uint64))
    inverse_powers = np.cumprod(np.full(1 << bits, pow(_BASE, -1, 2**64), np.uint64))
    return powers, inverse_powers


def mix(bits: np.ndarray) -> np.ndarray:
    """Let every bit depend on every other, in place, with the finalizer of MurmurHash3."""
    for multiplier in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53):
        bits ^= bits >> np.uint64(33)
        bits *= np.uint64(multiplier)
    bits ^= bits >> np.uint64(33)
    return bits


def code_points_in(character_class: str) -> np.ndarray:
    """Mark the code points that a regular expression's class holds. Look one up with `take(mode="clip")`."""
    return pc.match_substring_regex(_characters(), f"[{character_class}]").to_numpy(zero_copy_only=False)


@functools.cache
def _characters() -> pa.Array:
    code_points = np.arange(_CODE_POINTS, dtype=np.uint32)
    code_points[0xD800:0xE000] = 0  # surrogates are not characters
    return pa.array(list(code_points.tobytes().decode("utf-32-le")))


@functools.cache
def _character_tables() -> tuple[np.ndarray, np.ndarray]:
    """Return each code point's kind, and its code point without case, which is 0 for a separator."""
    is_letter = code_points_in(r"\pL\pN")
    is_unspaced = code_points_in("".join(rf"\p{{{script}}}" for script in _UNSPACED_SCRIPTS))
    kinds = np.full(_CODE_POINTS, _SEPARATOR, np.uint8)
    kinds[is_letter] = _LETTER
    kinds[is_letter & is_unspaced] = _UNSPACED
    kinds[code_points_in(r"\pM")] = _MARK
    kinds[code_points_in(r"\p{Cf}\x{FE00}-\x{FE0F}")] = _INVISIBLE  # soft hyphens, joiners, variation selectors
    caseless = pc.utf8_lower(pc.utf8_upper(_characters()))  # by way of upper case for the final sigma
    letters = np.frombuffer("".join(caseless.to_pylist()).encode("utf-32-le"), np.uint32)
    return kinds, np.where(kinds == _SEPARATOR, 0, letters)
