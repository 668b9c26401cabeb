"""MinHash (Broder, 1997) over word 5-grams, for many texts at once.

A signature holds, for each of 256 hash functions, the least hash of any of a text's 5-grams. Two texts have the same
least hash with a chance equal to the Jaccard similarity of their sets of 5-grams. Bands of the signature find the texts
that may be similar, and a sketch of one bit for each hash (Li and König, 2010) then estimates how similar they are.
All arithmetic is on integers, so every machine gives the same result.
"""

import math
from collections.abc import Sequence

import numpy as np

from bertscale.text.ngrams import Hashes, hash_rows, mix, ngram_hashes, word_hashes
from bertscale.text.ragged import offsets_of

NUM_BANDS = 16
_NUM_HASHES = 256
_NGRAM_WORDS = 5
_BLOCK_NGRAMS = 65_536  # hashed at once, which keeps the arrays in the processor's cache
_BAND_MATCH_CHANCE = 0.2  # for a pair at the threshold, which then shares one of 16 bands 97 times in 100
_STANDARD_ERRORS = 1.5  # the estimate for a pair at the threshold falls further short 7 times in 100
_MULTIPLIERS = mix(np.arange(1, _NUM_HASHES + 1, dtype=np.uint64)).astype(np.uint32) | np.uint32(1)
_SCRAMBLER = np.uint32(0x9E3779B1)  # a least hash begins with zeros, and its product with this does not


def shingles(texts: Sequence[str]) -> Hashes:
    """Hash each text's 5-grams. A text of one to four words is a single 5-gram, and one with no word has none."""
    words = word_hashes(texts)
    counts = np.diff(words.offsets)
    missing = np.where(counts > 0, np.maximum(_NGRAM_WORDS - counts, 0), 0)
    padded = np.insert(words.values, np.repeat(words.offsets[1:], missing), 0)
    return ngram_hashes(Hashes(padded, offsets_of(counts + missing)), _NGRAM_WORDS)


def signatures(ngrams: Hashes) -> np.ndarray:
    """Return the signatures, as (texts, 256) of uint32. That of a text with no n-gram means nothing."""
    values = ngrams.values.astype(np.uint32) | np.uint32(1)  # multiplying by an odd number permutes the odd numbers
    texts = np.flatnonzero(np.diff(ngrams.offsets))
    starts = ngrams.offsets[texts]
    least = np.full((len(ngrams.offsets) - 1, _NUM_HASHES), np.iinfo(np.uint32).max, np.uint32)
    for start in range(0, len(values), _BLOCK_NGRAMS):
        block = values[start : start + _BLOCK_NGRAMS]
        first = np.searchsorted(starts, start, "right") - 1  # this text may have begun in an earlier block
        past = np.searchsorted(starts, start + len(block))
        block_least = _least_hashes(block, np.maximum(starts[first:past] - start, 0))
        rows = texts[first:past]
        least[rows] = np.minimum(least[rows], block_least)
    return least


def _least_hashes(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return (starts, 256): under each hash function, the least hash of the values from each start to the next."""
    least = np.empty((_NUM_HASHES, len(starts)), np.uint32)
    hashed = np.empty_like(values)
    for multiplier, row in zip(_MULTIPLIERS, least, strict=True):
        np.multiply(values, multiplier, out=hashed)
        np.minimum.reduceat(hashed, starts, out=row)
    return least.T


def band_hashes(signatures: np.ndarray, threshold: float) -> np.ndarray:
    """Return (texts, 16) of uint64. Texts that are at least `threshold` similar most likely have one in common."""
    width = _band_width(threshold)
    bands = signatures[:, : NUM_BANDS * width].reshape(len(signatures), NUM_BANDS, width)
    return hash_rows(bands)


def _band_width(threshold: float) -> int:
    """Choose how many hashes make a band. A pair of similarity `s` has a band in common with a chance of `s**width`."""
    widest = _NUM_HASHES // NUM_BANDS
    if threshold**widest >= _BAND_MATCH_CHANCE:
        return widest
    return round(math.log(_BAND_MATCH_CHANCE, threshold))


def sketches(signatures: np.ndarray) -> np.ndarray:
    """Keep one well-mixed bit of each hash, as (texts, 32) of uint8."""
    top_bits = (signatures * _SCRAMBLER) >> np.uint32(31)
    return np.packbits(top_bits.astype(np.uint8), axis=1)


def similarity(sketches: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Estimate the Jaccard similarity of each pair of sketches. The bits of unequal hashes differ half the time."""
    differing = np.bitwise_count(sketches.view(np.uint64) ^ others.view(np.uint64)).sum(axis=1)
    return 1 - 2 * differing / _NUM_HASHES


def least_estimate(threshold: float) -> float:
    """Return the estimate from which a pair counts as `threshold` similar. It allows for the error of `similarity`."""
    return threshold - _STANDARD_ERRORS * math.sqrt((1 - threshold * threshold) / _NUM_HASHES)
