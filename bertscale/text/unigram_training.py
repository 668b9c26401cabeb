"""Learning the pieces and scores of a byte-level Unigram model, which are the same for the same word counts.

BPE proposes twice as many pieces as are wanted. Each round then cuts the words in their likeliest way, scores
the pieces by how often they were used (Viterbi EM), and drops those whose loss costs the least likelihood.

The trainer of `tokenizers` adds floats in the order of its threads and hash tables, so no two of its runs agree. Here
counts are integers and scores are multiples of a power of two, so every sum is exact in any order.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping

import tokenizers
from tokenizers import models, pre_tokenizers

from bertscale.text.bpe_training import BYTES, learn_merges, merged_tokens

Scores = dict[str, float]  # the log probability of each piece

_PROPOSED_PER_PIECE = 2  # more is slower, and cuts unseen text no better
_KEPT_EACH_ROUND = 0.8
_SCORE_STEP = 2**-10
_UNUSED_COUNT = 0.5  # of a piece that no word was cut into
_WORDS_PER_CALL = 2_000


def learn_pieces(words: Mapping[str, int], count: int, min_frequency: int) -> list[tuple[str, float]]:
    """Return every byte and up to `count` longer pieces with their scores, the likeliest first."""
    longer = merged_tokens(learn_merges(words, count * _PROPOSED_PER_PIECE, min_frequency))
    words_by_count = defaultdict(list)
    for word, word_count in words.items():
        words_by_count[word_count].append(word)
    scores = dict.fromkeys(BYTES + longer, -1.0)  # at first, the fewest pieces win
    while True:
        uses = _count_uses(words_by_count, scores)
        scores = _log_probabilities(BYTES + longer, uses)
        if len(longer) <= count:
            return sorted(scores.items(), key=lambda item: (-item[1], item[0]))
        losses = {piece: uses[piece] * (scores[piece] - _score_in_parts(piece, scores)) for piece in uses}
        by_loss = sorted(longer, key=lambda piece: -losses.get(piece, 0))
        kept = set(by_loss[: max(count, int(len(longer) * _KEPT_EACH_ROUND))])
        longer = [piece for piece in longer if piece in kept]  # in BPE's order, which breaks the ties
        scores = {piece: scores[piece] for piece in BYTES + longer}


def _count_uses(words_by_count: Mapping[int, list[str]], scores: Scores) -> Counter[str]:
    backend = tokenizers.Tokenizer(models.Unigram(list(scores.items())))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    pieces = list(scores)
    uses = Counter[str]()
    for word_count, words in words_by_count.items():
        for start in range(0, len(words), _WORDS_PER_CALL):
            [encoding] = backend.encode_batch_fast([" ".join(words[start : start + _WORDS_PER_CALL])])
            for index, times in Counter(encoding.ids).items():
                uses[pieces[index]] += times * word_count
    return uses


def _log_probabilities(pieces: list[str], uses: Counter[str]) -> Scores:
    counts = {piece: uses[piece] or _UNUSED_COUNT for piece in pieces}
    total = sum(counts.values())
    return {piece: round(math.log(count / total) / _SCORE_STEP) * _SCORE_STEP for piece, count in counts.items()}


def _score_in_parts(piece: str, scores: Scores) -> float:
    """Return the score of the likeliest way to spell `piece` with other pieces."""
    best = [0.0]  # for each length of its beginning
    for end in range(1, len(piece) + 1):
        starts = range(1 if end == len(piece) else 0, end)
        ways = [best[start] + scores[part] for start in starts if (part := piece[start:end]) in scores]
        best.append(max(ways, default=-math.inf))
    return best[-1]
