"""Words that are appended to a vocabulary, and decoding text that holds them.

An "added token" of `tokenizers` is cut out of the text before the model sees it. That suits WordPiece, which keeps no
spaces. BPE and Unigram spell a word with the space before it, and would lose that space or gain one after the word. So
there a new word goes into the model's own vocabulary, as if it had been learned.
"""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers
from tokenizers import AddedToken, models

from bertscale.errors import UserError
from bertscale.text.fingerprints import ADDED_WORDS
from bertscale.text.normalization import normalized

_NEVER_CHOSEN = -1000.0  # as a Unigram score
_IN_WORD = r"\p{L}\p{M}\p{N}"


class Choice(NamedTuple):
    new: list[str]
    skipped: dict[str, list[str]]  # by the reason


def pieces(backend: tokenizers.Tokenizer, word: str) -> list[int]:
    """Return the ids of a word in running text, where byte-level BPE spells it with the space before it."""
    return backend.encode(f" {word}", add_special_tokens=False).ids


def old_pieces(base: tokenizers.Tokenizer, wider: tokenizers.Tokenizer, token: str) -> list[int]:
    """Return the ids that `base` gives to the text of a token that `wider` adds to it."""
    if isinstance(wider.model, models.WordPiece) or wider.model.token_to_id(token) is None:
        return pieces(base, token.strip())
    return [piece.id for piece in base.model.tokenize(token)]


def add_words(base: tokenizers.Tokenizer, words: Sequence[str], unk_id: int) -> tokenizers.Tokenizer:
    """Return a copy in which each of `words` is one token where it stands alone. Known words keep their ids."""
    if words and base.get_vocab_size() != max(base.get_vocab().values()) + 1:
        raise UserError("This tokenizer's ids have gaps, so a new token would take an id that is in use.")
    spellings = {word: _spellings(base, word) for word in choose_words(base, words, unk_id).new}
    backend = _with_model_tokens(base, [token for tokens in spellings.values() for token in tokens])
    backend.add_tokens([_added_token(base, word) for word, tokens in spellings.items() if not tokens])
    return backend


def choose_words(backend: tokenizers.Tokenizer, words: Sequence[str], unk_id: int) -> Choice:
    """Sort words into those that need a token and those that do not."""
    added = {normalized(backend, token.content).strip() for token in _added_words(backend)}
    new: dict[str, str] = {}
    skipped = defaultdict(list)
    for word in words:
        form = normalized(backend, word).strip()
        if len(word.split()) != 1 or not form:
            raise UserError(f"{word!r} is not one word, so it cannot be one token.")
        ids = pieces(backend, word)
        spelling, *_ = _spellings(backend, word) or [word]
        is_listed = backend.token_to_id(spelling) is not None  # though it may never be met, as "##ing" is not
        if (len(ids) == 1 and ids != [unk_id]) or is_listed or form in added:
            skipped["each has a token already"].append(word)
        elif form in new:
            skipped["each is read as an earlier one"].append(word)
        else:
            new[form] = word
    return Choice(list(new.values()), skipped)


def _added_words(backend: tokenizers.Tokenizer) -> list[AddedToken]:
    return [token for token in backend.get_added_tokens_decoder().values() if token.normalized]


def _spellings(backend: tokenizers.Tokenizer, word: str) -> list[str]:
    """Return how the model meets a word after a space and after none. It is empty if the model cannot take it whole."""
    if not isinstance(backend.model, models.BPE | models.Unigram) or not backend.pre_tokenizer:
        return []
    cuts = [backend.pre_tokenizer.pre_tokenize_str(normalized(backend, text)) for text in (f" {word}", word)]
    if any(len(parts) != 1 for parts in cuts):  # as "IL-6" is cut at the hyphen
        return []
    spellings = [spelling for [(spelling, _)] in cuts]
    if _merges_across_punctuation(backend):  # then a word may also follow a bracket
        spellings[1] = spellings[1].removeprefix("▁")
    return spellings


def _merges_across_punctuation(backend: tokenizers.Tokenizer) -> bool:
    """SentencePiece's BPE gets "word," as one word, and so would not find "word" in its vocabulary."""
    return isinstance(backend.model, models.BPE) and len(backend.pre_tokenizer.pre_tokenize_str("a,")) == 1


def _isolating(tokens: list[str], pre_tokenizer: dict[str, Any]) -> dict[str, Any]:
    """Return a pre-tokenizer that also cuts out each of `tokens` where it is a whole word."""
    choices = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
    pattern = f"{ADDED_WORDS}(?:(?=▁)|(?<![{_IN_WORD}]))(?:{choices})(?![{_IN_WORD}])"
    split = {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
    return {"type": "Sequence", "pretokenizers": [pre_tokenizer, split]}


def _with_model_tokens(base: tokenizers.Tokenizer, tokens: list[str]) -> tokenizers.Tokenizer:
    spec = json.loads(base.to_str())
    model = spec["model"]
    new = [token for token in dict.fromkeys(tokens) if base.token_to_id(token) is None]
    # Added tokens are numbered after the model's, so those that exist keep their ids only by joining it.
    earlier = [token["content"] for token in spec["added_tokens"] if token["id"] >= len(model["vocab"])]
    if new and model["type"] == "BPE":
        model["vocab"] |= {token: index for index, token in enumerate(earlier + new, len(model["vocab"]))}
        model["ignore_merges"] = True  # a whole word that is in the vocabulary is taken as it is
        if _merges_across_punctuation(base):
            spec["pre_tokenizer"] = _isolating(new, spec["pre_tokenizer"])
    elif new:
        scored = [(token, _winning_score(base, model, token)) for token in new]
        model["vocab"] += [(token, _NEVER_CHOSEN) for token in earlier] + scored
    return tokenizers.Tokenizer.from_str(json.dumps(spec))


def _winning_score(base: tokenizers.Tokenizer, model: dict[str, Any], token: str) -> float:
    """Return a Unigram score that just beats the token's old pieces, and any shorter new tokens in it."""
    in_pieces = sum(model["vocab"][piece.id][1] for piece in base.model.tokenize(token))
    return round(float(in_pieces) + len(token) ** 2 * 1e-6, 9)


def _added_token(backend: tokenizers.Tokenizer, word: str) -> AddedToken:
    """Return a token that leaves the white space around it alone."""
    if isinstance(backend.model, models.WordPiece):
        return AddedToken(word, single_word=True, normalized=True)
    form = normalized(backend, word)
    # The byte-level decoder reads the "é" of a token as one byte, unless the token has a character that is no byte's.
    if backend.decoder and backend.decoder.decode([form]) != form:
        return AddedToken(f" {form}", normalized=True)
    return AddedToken(form, single_word=True, normalized=True)


def decode(backend: tokenizers.Tokenizer, ids: Sequence[int]) -> str:
    """Decode with special tokens, and with the space that an added token took in when the text was read."""
    taking_space = {index for index, token in backend.get_added_tokens_decoder().items() if token.lstrip}
    spaced = list(ids[:1])
    for token_id in ids[1:]:
        if token_id in taking_space:
            spaced += pieces(backend, "")
        spaced.append(token_id)
    return backend.decode(spaced, skip_special_tokens=False)
