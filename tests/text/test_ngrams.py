"""Word and n-gram hashes are equal exactly where the words are."""

import random

import numpy as np
import pytest

from bertscale.text.ngrams import ngram_hashes, word_hashes


def rows(hashes):
    return [row.tolist() for row in np.split(hashes.values, hashes.offsets[1:-1])]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("“Don't,” she SAID -- twice_over (in 1999).", "don t she said twice over in 1999"),
        ("ΟΔΌΣ Cafe\u0301 ＡＢＣ hy\u00adphen", "οδός café abc hyphen"),
        ("北京是2008年的host。", "北 京 是 2008 年 的 host"),
        ("がっこうへ", "が っ こ う へ"),
        ("ที่นี่ดี", "ที่ นี่ ดี"),
        ("हिन्दी, भाषा।", "हिन्दी भाषा"),
        ("\u0301a ≠ b ❤\ufe0f \U000e0041", "a b"),
        ("No. ２...Café.\u0301x.", "no 2 cafe\u0301 x"),
        ("?!", ""),
    ],
)
def test_words(text, words):
    expected = word_hashes(words.split()).values.tolist()
    assert len(expected) == len(words.split())
    assert rows(word_hashes(["before\u00ad", text, "", "after"]))[1] == expected


def test_marks_tell_words_apart():
    assert len(set(word_hashes(["कि की कु ที ที่ e é"]).values.tolist())) == 7


@pytest.mark.parametrize("n", [1, 5, 13])
def test_ngrams_are_equal_where_their_words_are(n, monkeypatch):
    monkeypatch.setattr("bertscale.text.ngrams._BLOCK_WORDS", 7)
    rng = random.Random(n)
    texts = [rng.choices(["ab", "ba", "abab"], [8, 1, 1], k=rng.randrange(30)) for _ in range(200)]
    found = rows(ngram_hashes(word_hashes([rng.choice([" ", ",\n"]).join(text) for text in texts]), n))
    pairs = set()
    for text, hashes in zip(texts, found, strict=True):
        pairs.update(zip([tuple(text[at : at + n]) for at in range(len(text) - n + 1)], hashes, strict=True))
    assert len(pairs) == len({ngram for ngram, _ in pairs}) == len({value for _, value in pairs})


def test_no_texts_and_too_few_words():
    assert ngram_hashes(word_hashes([]), 5).offsets.tolist() == [0]
    assert ngram_hashes(word_hashes(["a b"]), 5).offsets.tolist() == [0, 0]
