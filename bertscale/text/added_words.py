"""Words that are appended to a vocabulary, and decoding text that holds them."""

from collections.abc import Sequence

import tokenizers
from tokenizers import AddedToken, models

from bertscale.errors import UserError


def pieces(backend: tokenizers.Tokenizer, word: str) -> list[int]:
    """Return the ids of a word in running text, where byte-level BPE spells it with the space before it."""
    return backend.encode(f" {word}", add_special_tokens=False).ids


def add_words(base: tokenizers.Tokenizer, words: Sequence[str], unk_id: int) -> tokenizers.Tokenizer:
    """Return a copy in which each of `words` is one token where it stands alone. Known words keep their ids."""
    backend = tokenizers.Tokenizer.from_str(base.to_str())
    if words and backend.get_vocab_size() != max(backend.get_vocab().values()) + 1:
        raise UserError("This tokenizer's ids have gaps, so a new token would take an id that is in use.")
    new: dict[str, str] = {}
    for word in words:
        form = backend.normalizer.normalize_str(word).strip() if backend.normalizer else word
        if len(word.split()) != 1 or not form:
            raise UserError(f"{word!r} is not one word, so it cannot be one token.")
        ids = pieces(base, word)
        if (len(ids) > 1 or ids == [unk_id]) and backend.token_to_id(word) is None:
            new.setdefault(form, word)
    takes_space = not isinstance(backend.model, models.WordPiece)
    backend.add_tokens([AddedToken(w, single_word=True, lstrip=takes_space, normalized=True) for w in new.values()])
    return backend


def decode(backend: tokenizers.Tokenizer, ids: Sequence[int]) -> str:
    """Decode with special tokens, and with the space that an added token took in when the text was read."""
    taking_space = {index for index, token in backend.get_added_tokens_decoder().items() if token.lstrip}
    spaced = list(ids[:1])
    for token_id in ids[1:]:
        if token_id in taking_space:
            spaced += pieces(backend, "")
        spaced.append(token_id)
    return backend.decode(spaced, skip_special_tokens=False)
