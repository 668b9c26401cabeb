"""Gopher's quality rules (Rae et al., 2021, arXiv 2112.11446), for many texts at once."""

import functools

import numpy as np

from bertscale.data.build.cleaning.languages import NO_LANGUAGE, detect_language
from bertscale.data.build.cleaning.rules import Drops, Limits, broken_rules
from bertscale.data.build.cleaning.words import Words

_ENGLISH_ONLY = {"min_word_length", "max_word_length", "min_stop_words"}
_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
_ENGLISH_STOP_WORD_SHARE = 0.08  # of a text's words; English prose has about twice that
_BULLETS = tuple("-*•‣◦▪●·")
_ELLIPSES = ("...", "…")


def find_low_quality(words: Words, limits: Limits) -> Drops:
    """The rules were made for English, so a text in another language is held only to those that suit any.

    The detector is slow beside the rules. It is asked only where its answer matters and is in doubt.
    """
    stop_words = _count_stop_words(words)
    measures = _measure(words, np.count_nonzero(stop_words, axis=0))
    is_plainly_english = stop_words.sum(axis=0) > _ENGLISH_STOP_WORD_SHARE * measures["min_words"]
    as_english = broken_rules("quality", measures, limits)
    as_other = broken_rules("quality", _for_any_language(words, measures), limits)
    drops = {}
    for index, drop in as_english.items():
        if drop == as_other.get(index) or is_plainly_english[index] or not _is_other_language(words.texts[index]):
            drops[index] = drop
        elif index in as_other:
            drops[index] = as_other[index]
    return drops


def _is_other_language(text: str) -> bool:
    return detect_language(text) not in {"en", *NO_LANGUAGE}


def _measure(words: Words, distinct_stop_words: np.ndarray) -> dict[str, np.ndarray]:
    """Return a value for each text, under the name of each setting in `quality.` that limits it."""
    num_tokens = np.maximum(np.diff(words.offsets), 1)
    num_words = words.sum_by_text(words.is_word)
    word_length = words.sum_by_text(words.lengths * words.is_word) / np.maximum(num_words, 1)
    bullet_lines, ellipsis_lines = np.array([_shares_of_lines(lines) for lines in words.lines]).T
    return {
        "min_words": num_words,
        "max_words": num_words,
        "min_word_length": word_length,
        "max_word_length": word_length,
        "max_hashes": np.array([text.count("#") for text in words.texts]) / num_tokens,
        "max_ellipses": np.array([sum(map(text.count, _ELLIPSES)) for text in words.texts]) / num_tokens,
        "max_bullet_lines": bullet_lines,
        "max_ellipsis_lines": ellipsis_lines,
        "min_alphabetic": words.sum_by_text(words.has_letter) / num_tokens,
        "min_stop_words": distinct_stop_words,
    }


def _for_any_language(words: Words, measures: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Punctuation does not count against the share of words with a letter: ordinary Russian has too much of it."""
    general = {rule: values for rule, values in measures.items() if rule not in _ENGLISH_ONLY}
    general["min_alphabetic"] = words.sum_by_text(words.has_letter) / np.maximum(measures["min_words"], 1)
    return general


def _shares_of_lines(lines: list[str]) -> tuple[float, float]:
    """Return the share of lines that start with a bullet, and the share that end with an ellipsis."""
    with_bullet = sum(line.startswith(_BULLETS) for line in lines)
    with_ellipsis = sum(line.endswith(_ELLIPSES) for line in lines)
    return with_bullet / len(lines), with_ellipsis / len(lines)


def _count_stop_words(words: Words) -> np.ndarray:
    """Return how often each occurs in each text, as (stop words, texts)."""
    occurrences = [np.flatnonzero(words.hashes == stop_word) for stop_word in _stop_word_hashes()]
    return np.diff([np.searchsorted(tokens, words.offsets) for tokens in occurrences])


@functools.cache
def _stop_word_hashes() -> np.ndarray:
    return Words.of(_STOP_WORDS).hashes
