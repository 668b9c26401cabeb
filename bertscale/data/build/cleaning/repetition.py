"""Gopher's repetition rules (Rae et al., 2021, arXiv 2112.11446), for many texts at once.

Each line of a document is a paragraph, so the paper's two rules for paragraphs are the two for lines.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bertscale.data.build.cleaning.rules import Drops, Limits, broken_rules
from bertscale.data.build.cleaning.words import Words
from bertscale.text.ngrams import mix
from bertscale.text.ragged import offsets_of

_TOP_NGRAMS = range(2, 5)
_LONGEST_NGRAM = 10
_MULTIPLIER = np.uint64(0xD1342543DE82EF95)  # any odd number with well spread bits


class _Repeats(NamedTuple):
    """The n-grams that occur more than once in their text. Each is known by the index of its first token."""

    n: int
    firsts: np.ndarray  # the first occurrence of each
    counts: np.ndarray  # how often each occurs
    later: np.ndarray  # all the other occurrences, in the order of the texts


def find_repetitive(words: Words, limits: Limits) -> Drops:
    return broken_rules("repetition", measure_repetition(words), limits)


def measure_repetition(words: Words) -> dict[str, np.ndarray]:
    """Return a value for each text, under the name of each setting in `repetition.` that limits it."""
    num_chars = np.array([len(text) for text in words.texts])
    lines, line_chars = np.array([_duplicate_lines(lines) for lines in words.lines]).T
    measures = {"max_duplicate_lines": lines, "max_duplicate_line_chars": line_chars / num_chars}
    chars_before = offsets_of(words.lengths)
    for repeats in _find_repeats(words):
        if repeats.n in _TOP_NGRAMS:
            measures[f"max_top_{repeats.n}gram"] = _chars_in_most_frequent(words, repeats) / num_chars
        else:
            measures[f"max_duplicate_{repeats.n}grams"] = _chars_in_later(words, repeats, chars_before) / num_chars
    return measures


def _duplicate_lines(lines: list[str]) -> tuple[float, int]:
    """Return the share of lines that repeat an earlier one, and how many characters they have."""
    distinct = set(lines)
    repeated_chars = sum(map(len, lines)) - sum(map(len, distinct))
    return (len(lines) - len(distinct)) / len(lines), repeated_chars


def _find_repeats(words: Words) -> Iterator[_Repeats]:
    """An n-gram can repeat only where the two shorter ones inside it do, so each round has far fewer to sort."""
    positions = np.arange(len(words.hashes))
    places = positions + words.owners  # these leave a gap between texts
    hashes = (
        words.hashes + mix(np.arange(len(words.texts), dtype=np.uint64))[words.owners]
    )  # n-grams of different texts never match
    for n in range(2, _LONGEST_NGRAM + 1):
        extensible = np.flatnonzero(np.diff(places[positions]) == 1)
        positions = positions[extensible]
        hashes = hashes[extensible] * _MULTIPLIER + words.hashes[n - 1 :][positions]
        repeated, group_starts = _group_equal(hashes)
        firsts = repeated[group_starts]
        counts = np.diff(group_starts, append=len(repeated))

        is_marked = np.zeros(len(hashes), bool)
        is_marked[repeated] = True
        repeated = np.flatnonzero(is_marked)
        is_marked[firsts] = False
        yield _Repeats(n, positions[firsts], counts, later=positions[np.flatnonzero(is_marked)])
        positions = positions[repeated]
        hashes = hashes[repeated]


def _group_equal(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the hashes that occur more than once, equal ones together, and where each group starts."""
    order, in_order = _stable_sort(hashes)
    starts_group = np.ones(len(order) + 1, bool)
    starts_group[1:-1] = in_order[1:] != in_order[:-1]
    shared = np.flatnonzero(~(starts_group[:-1] & starts_group[1:]))
    return order[shared], np.flatnonzero(starts_group[shared])


def _stable_sort(hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the order of the hashes, and the hashes in that order.

    NumPy sorts values several times faster than indices, so each index travels in the low bits of its hash.
    """
    low_bits = np.uint64((1 << len(hashes).bit_length()) - 1)
    packed = (hashes & ~low_bits) | np.arange(len(hashes), dtype=np.uint64)
    packed.sort()
    order = (packed & low_bits).view(np.int64)
    in_order = hashes[order]
    if np.any(in_order[1:] < in_order[:-1]):  # by rare chance, two hashes differ only in those bits
        order = np.argsort(hashes, kind="stable")
        in_order = hashes[order]
    return order, in_order


def _chars_in_most_frequent(words: Words, repeats: _Repeats) -> np.ndarray:
    """Count the characters in all occurrences of each text's most frequent n-gram, or the longest of several."""
    owners = words.owners[repeats.firsts]
    lasts = repeats.firsts + repeats.n - 1
    lengths = words.starts[lasts] + words.lengths[lasts] - words.starts[repeats.firsts]
    highest_counts = np.zeros(len(words.texts), np.int64)
    np.maximum.at(highest_counts, owners, repeats.counts)
    longest = np.zeros(len(words.texts), np.int64)
    np.maximum.at(longest, owners, lengths * (repeats.counts == highest_counts[owners]))
    return highest_counts * longest


def _chars_in_later(words: Words, repeats: _Repeats, chars_before: np.ndarray) -> np.ndarray:
    """Count the characters of the tokens in the later occurrences, once each where occurrences overlap."""
    ends = repeats.later + repeats.n
    ends[:-1] = np.minimum(ends[:-1], repeats.later[1:])
    chars = chars_before[ends] - chars_before[repeats.later]
    return np.bincount(words.owners[repeats.later], chars, minlength=len(words.texts))
