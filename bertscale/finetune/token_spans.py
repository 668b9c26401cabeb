"""Which characters of a text each token stands for, for the tasks whose labels are spans of characters.

A tokenizer's own offsets are not taken as they are. Its post-processor trims a leading space off a token even where the
text has none there, and so cuts the first letter. SentencePiece's normalizer shifts them all if it drops the first
character. A character that normalizing joins to the one before, such as an accent, is left out of them.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex
import tokenizers

from bertscale.text.normalization import normalized
from bertscale.text.tokenizer import Tokenizer

LONE_SPACES = ("▁", "Ġ")  # as SentencePiece and byte-level BPE spell the token
_INVISIBLE = regex.compile(r"[\p{Cc}\p{Cf}\ufffd]")
_LETTERS_AND_MARKS = regex.compile(r"[\p{L}\p{M}]*")
_TEXTS_A_CALL = 256


class Pieces(NamedTuple):
    """Runs of a text's tokens, each with its characters. They are in order, apart, and have no space at an end."""

    tokens: np.ndarray  # [pieces, 2]: the first, and one past the last
    characters: np.ndarray  # [pieces, 2]

    def touched_by(self, start: int, end: int) -> slice:
        """Return the pieces that have any of these characters."""
        starts, ends = self.characters.T
        return slice(int(ends.searchsorted(start, side="right")), int(starts.searchsorted(end)))

    def characters_of(self, first: int, stop: int) -> tuple[int, int] | None:
        """Return where the text of these tokens starts and ends, or None if they are white space."""
        firsts, stops = self.tokens.T
        held = self.characters[stops.searchsorted(first, side="right") : firsts.searchsorted(stop)]
        return (int(held[0, 0]), int(held[-1, 1])) if len(held) else None


def tokenize_in_pieces(tokenizer: Tokenizer, texts: Sequence[str]) -> Iterator[tuple[tokenizers.Encoding, Pieces]]:
    """A piece is one token, or those that start in the same character. A token of white space is in no piece."""
    backend = _without_post_processor(tokenizer.backend)
    for first in range(0, len(texts), _TEXTS_A_CALL):
        views = [_view(text, backend) for text in texts[first : first + _TEXTS_A_CALL]]
        encodings = backend.encode_batch([view.encoded for view in views], add_special_tokens=False)
        for view, encoding in zip(views, encodings, strict=True):
            pieces = np.array(_pieces(view.spaced, encoding), np.int32).reshape(-1, 4)
            characters = np.c_[view.places[pieces[:, 2]], view.places[pieces[:, 3] - 1] + 1]
            yield encoding, Pieces(pieces[:, :2], characters)


def with_whole_offsets(tokenizer: Tokenizer) -> Tokenizer:
    """Return a tokenizer whose own offsets cut no letter off a word, for `transformers` to use with a saved model."""
    text = "the a in"
    offsets = tokenizer.backend.encode(text).offsets
    if all(any(start <= text.index(word) < end for start, end in offsets) for word in text.split()):
        return tokenizer
    untrimmed = tokenizer.backend.to_str().replace('"trim_offsets":true', '"trim_offsets":false')
    return replace(tokenizer, backend=tokenizers.Tokenizer.from_str(untrimmed))


@functools.lru_cache(1)
def _without_post_processor(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    bare = tokenizers.Tokenizer.from_str(backend.to_str())
    bare.post_processor = None
    return bare


class _View(NamedTuple):
    encoded: str  # a text without the invisible characters that the tokenizer drops
    spaced: str  # the same, with a space for each that it reads as one
    places: np.ndarray  # of their characters in the text


def _view(text: str, backend: tokenizers.Tokenizer) -> _View:
    forms = {character: normalized(backend, f"a{character}a") for character in set(_INVISIBLE.findall(text))}
    dropped = [ord(character) for character, form in forms.items() if form == normalized(backend, "aa")]
    spaces = {ord(character): " " for character, form in forms.items() if form == normalized(backend, "a a")}
    if not dropped:
        return _View(text, text.translate(spaces) if spaces else text, np.arange(len(text)))
    encoded = text.translate(dict.fromkeys(dropped))
    return _View(encoded, encoded.translate(spaces), np.flatnonzero(~np.isin(list(map(ord, text)), dropped)))


def _pieces(text: str, encoding: tokenizers.Encoding) -> list[list[int]]:
    """Return each piece's first token, stop token, start and end."""
    pieces: list[list[int]] = []
    for number, (token, (start, end)) in enumerate(zip(encoding.tokens, encoding.offsets, strict=True)):
        covered = text[start:end].lstrip()
        if not covered or (token in LONE_SPACES and token != covered):  # one that was added has the next character
            continue
        start = end - len(covered)
        if pieces and start <= pieces[-1][2]:
            pieces[-1][1] = number + 1
            pieces[-1][3] = max(pieces[-1][3], end)
        else:
            pieces.append([number, number + 1, start, end])
    for piece, (_, _, next_start, _) in pairwise([*pieces, [0, 0, len(text), 0]]):
        _, _, start, end = piece
        end = start + len(text[start : min(end, next_start)].rstrip())
        joined = _LETTERS_AND_MARKS.match(text, end, next_start) if end < next_start else None
        piece[3] = joined.end() if joined else end
    return pieces
