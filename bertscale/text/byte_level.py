"""Tokenizers whose tokens are runs of UTF-8 bytes. Each byte is a token, so no text is unknown to them."""

from collections.abc import Iterable

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, pre_tokenizers

from bertscale.config.corpus import VocabConfig
from bertscale.text.bpe_training import BYTES, learn_merges, merged_tokens
from bertscale.text.normalization import byte_level_normalizer
from bertscale.text.tokenizer import SPECIAL_NAMES, Tokenizer, from_backend
from bertscale.text.unigram_training import learn_pieces
from bertscale.text.word_counts import count_words

_SPECIALS = [bert_name for bert_name, _ in SPECIAL_NAMES.values()]
# A token lies within letters, digits or other signs, with the space before them. Combining marks and joiners count as
# letters, or no token of Hindi, Thai or Persian could reach past one.
_WORD = r" ?[\p{L}\p{M}\u200c\u200d]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"


def train_byte_level(sample: Iterable[bytes], config: VocabConfig) -> Tokenizer:
    """Train BPE or Unigram on documents that are held as UTF-8."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = byte_level_normalizer(config)
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORD), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    words = count_words(sample, backend)
    room = config.size - len(_SPECIALS) - len(BYTES)
    if config.algorithm == "bpe":
        merges = learn_merges(words, room, config.min_frequency)
        tokens = _SPECIALS + BYTES + merged_tokens(merges)
        backend.model = models.BPE({token: index for index, token in enumerate(tokens)}, merges)
    else:
        pieces = [(name, 0.0) for name in _SPECIALS] + learn_pieces(words, room, config.min_frequency)
        backend.model = models.Unigram(pieces, unk_id=_SPECIALS.index("[UNK]"))
    # A typed [MASK] stands for a token together with the space before it.
    backend.add_special_tokens([AddedToken("[MASK]", lstrip=True, normalized=False)])
    return from_backend(backend, {})
