"""Counting the characters that a tokenizer loses or misreads, by cause, and naming the setting that mends each.

A count of [UNK] tokens cannot do this: one of them may stand for a whole sentence, and a deleted character leaves none.
"""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from bertscale.text.encoding import CorpusEncoder
from bertscale.text.normalization import normalized
from bertscale.text.ragged import offsets_of

_JOINERS = "\u200c\u200d"
_TURKISH_LETTERS = "\u0130\u0131"  # the dotted capital I and the dotless small one
_INDENTATION = re.compile(r"\n([ \t]{2,}+|\t)(?=\S)")
_CACHED_WORDS = 50_000

# Each of these counts is of characters that are gone from the ids.
_LOST = ("not_in_vocabulary", "in_long_runs", "in_other_form", "joiners", "marks", "invisible", "indentation")

_LOSSLESS = "`bertscale vocab algorithm=bpe` or `algorithm=unigram`"
_NFC = "Train the tokenizer with `bertscale vocab normalize=nfc`, or convert the files to the form that it knows."
# For each count: the share of all characters above which it is warned of, and what to say of those characters.
_WARNINGS = {
    "not_in_vocabulary": (
        0.005,
        "become [UNK]. The tokenizer does not suit this text: train one with `bertscale vocab`, and raise its size= "
        "or set algorithm=bpe, which knows every character.",
    ),
    "in_long_runs": (
        0.001,
        f"become [UNK], since WordPiece gives up on a long run with no space in it. {_LOSSLESS} keeps them.",
    ),
    "in_other_form": (0.001, f"become [UNK] only because their accents are stored in another Unicode form. {_NFC}"),
    "unnormalized": (0.001, f"are accents stored apart from their letters, so words that look alike differ. {_NFC}"),
    "joiners": (
        0.001,
        f"are zero-width joiners, such as Persian's half-space, and are deleted. {_LOSSLESS} keeps them.",
    ),
    "marks": (
        0.001,
        "are vowel signs or other marks, and are deleted as accents. `bertscale vocab strip_accents=false` keeps them.",
    ),
    "invisible": (
        0.005,
        "are invisible or stand for undecodable bytes, and are deleted. Check encoding=, or keep them with "
        f"{_LOSSLESS}.",
    ),
    "indentation": (0.02, f"indent their lines, which this tokenizer cannot express. For code, {_LOSSLESS} can."),
    "turkish_letters": (
        0.005,
        "are Turkish letters, whose capitals are lower-cased by English rules. "
        "Train the tokenizer with `bertscale vocab language=tr` or `lowercase=false`.",
    ),
}


class LostTextCounter:
    """Its `counts` are of `all` characters, and of those under each cause. Only lost white space counts."""

    def __init__(self, encoder: CorpusEncoder, unk_id: int) -> None:
        self.counts = Counter[str]()
        self._backend = encoder.backend
        self._normalized = functools.partial(normalized, self._backend)
        self._unk_id = unk_id
        self._longest_word = getattr(self._backend.model, "max_input_chars_per_word", None)
        self._tells_forms_apart = self._normalized("e\u0301") != self._normalized("\u00e9")
        indented, flush = self._backend.encode_batch_fast(["a\n    a", "a\n  a"], add_special_tokens=False)
        self._drops_indentation = indented.ids == flush.ids
        self._cause_of_character = functools.cache(self._find_cause_of_character)
        self._unknown_in_word = functools.lru_cache(_CACHED_WORDS)(self._find_unknown_in_word)

    def add(self, sentences: Sequence[str], ids: np.ndarray, lengths: np.ndarray) -> None:
        """`ids` and `lengths` are what the encoder made of the sentences."""
        counts = self._count_characters("".join(sentences))
        if self._tells_forms_apart:
            counts["unnormalized"] = sum(_composable_accents(text) for text in sentences if not text.isascii())
        unknown_at = np.flatnonzero(ids == self._unk_id)
        with_unknown = np.unique(np.searchsorted(offsets_of(lengths), unknown_at, side="right") - 1)
        words = Counter(word for index in with_unknown.tolist() for word in sentences[index].split(" "))
        for word, times in words.items():
            for cause, characters in self._unknown_in_word(word):
                counts[cause] += characters * times
        self.counts += counts

    def add_indentation(self, texts: Iterable[str]) -> None:
        """Count what the sentences of these texts do not show."""
        if self._drops_indentation:
            lost = sum(len(indentation) for text in texts for indentation in _INDENTATION.findall(text))
            self.counts += Counter(all=lost, indentation=lost)

    def _count_characters(self, text: str) -> Counter[str]:
        points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        counts = Counter(all=int(np.count_nonzero(points != ord(" "))))
        histogram = np.bincount(points[(points < ord(" ")) | (points > ord("~"))])
        for point in np.flatnonzero(histogram).tolist():
            if chr(point).isspace():
                counts["all"] -= int(histogram[point])
            elif cause := self._cause_of_character(chr(point)):
                counts[cause] += int(histogram[point])
        return counts

    def _find_cause_of_character(self, character: str) -> str | None:
        if character in _TURKISH_LETTERS:
            return "turkish_letters" if self._normalized("I") == self._normalized("i") else None
        if self._normalized(f"a{character}a") != self._normalized("aa"):
            return None
        if character in _JOINERS:
            return "joiners"
        if "\u0300" <= character <= "\u036f":  # to strip these accents is a choice, and no accident
            return None
        return "marks" if unicodedata.category(character) == "Mn" else "invisible"

    def _find_unknown_in_word(self, word: str) -> tuple[tuple[str, int], ...]:
        """Return the cause and the number of characters of each [UNK] in a word."""
        found = []
        for text in self._unknown_spans(word):
            if self._longest_word and len(self._normalized(text)) > self._longest_word:
                cause = "in_long_runs"
            elif self._is_known_in_another_form(text):
                cause = "in_other_form"
            else:
                cause = "not_in_vocabulary"
            # Those that were deleted first have been counted.
            found.append((cause, sum(self._cause_of_character(c) not in _LOST for c in text if not c.isspace())))
        return tuple(found)

    def _is_known_in_another_form(self, text: str) -> bool:
        others = {unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)} - {text}
        return any(not self._unknown_spans(other) for other in others)

    def _unknown_spans(self, text: str) -> list[str]:
        encoding = self._backend.encode(text, add_special_tokens=False)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        return [text[start:end] for index, (start, end) in spans if index == self._unk_id]


def _composable_accents(text: str) -> int:
    return max(len(text) - len(unicodedata.normalize("NFC", text)), 0)


def lost_share(counts: Mapping[str, int]) -> float:
    """Return the share of the characters that became [UNK] or were deleted."""
    return sum(counts.get(cause, 0) for cause in _LOST) / max(counts.get("all", 0), 1)


def find_warnings(counts: Mapping[str, int]) -> Iterator[str]:
    shares = {cause: counts.get(cause, 0) / max(counts.get("all", 0), 1) for cause in _WARNINGS}
    causes = [cause for cause, (limit, _) in _WARNINGS.items() if shares[cause] > limit]
    if "in_other_form" in causes and "unnormalized" in causes:  # they are one fault, with one remedy
        causes.remove("unnormalized")
    for cause in causes:
        yield f"{shares[cause]:.1%} of the characters {_WARNINGS[cause][1]}"
