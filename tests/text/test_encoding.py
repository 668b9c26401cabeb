import functools
import gzip
import json
from itertools import islice

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from bertscale.text import encoding
from bertscale.text.encoding import CorpusEncoder, sentence_ends
from bertscale.text.sentences import split_sentences
from bertscale.text.tokenizer import load_tokenizer
from tests.helpers import BERT_BASE

AWKWARD = [*" \t\x0b\x0c\x00\x1c\x85\xa0\u2028\u200b\u0301\ufffd\u3000İßΣé中文한ि😀.!?。'\"(“”#-_", "[SEP]", "[MASK]"]
AWKWARD += ["the", "unaffable", "covid", "Mr. ", ". A", "x" * 101]
TEXT = st.lists(st.sampled_from(AWKWARD) | st.characters(codec="utf-8", exclude_characters="\r\n")).map("".join)
QUICK = settings(max_examples=150, deadline=None, derandomize=True, database=None)


@functools.cache
def ours_and_reference(source, new_words=()):
    tokenizer = load_tokenizer(source).with_words(new_words)
    reference = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    reference.encode_special_tokens = True
    return CorpusEncoder(tokenizer), lambda text: reference.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("which", [(BERT_BASE,), ("google-bert/bert-base-cased", ("covid",)), (BERT_BASE, ("中文",))])
@QUICK
@given(sentences=st.lists(TEXT.map(str.strip), max_size=4))
def test_ids_equal_those_of_tokenizers(which, sentences):
    encoder, reference = ours_and_reference(*which)
    ids, lengths, words = encoder.encode(sentences)
    assert ids.tolist() == [index for text in sentences for index in reference(text)]
    assert lengths.tolist() == [len(reference(text)) for text in sentences]
    assert words.tolist() == [len(list(filter(None, text.split(" ")))) for text in sentences]


def test_special_tokens_in_the_text_stay_text():
    for source in (BERT_BASE, "answerdotai/ModernBERT-base"):
        tokenizer = load_tokenizer(source)
        ids = CorpusEncoder(tokenizer).encode(["Write [SEP] or [MASK], not [CLS]."])[0].tolist()
        assert not set(ids) & set(tokenizer.special_ids.values())
        assert "sep" in tokenizer.backend.decode(ids).lower()


def test_real_documents_get_the_ids_of_the_whole_text_also_when_the_cache_is_full(real_data, monkeypatch):
    monkeypatch.setattr(encoding, "_CACHE_WORDS", 5000)
    with gzip.open(real_data / "corpus/wikipedia-00.jsonl.gz") as file:
        lines = list(islice(file, 8))
    lines += [line for path in (real_data / "languages").iterdir() for line in path.read_bytes().splitlines()[:6]]
    encoder, reference = CorpusEncoder(load_tokenizer(BERT_BASE)), ours_and_reference(BERT_BASE)[1]
    for text in (json.loads(line)["text"] for line in lines):
        assert encoder.encode(split_sentences(text, "en"))[0].tolist() == reference(text)


@pytest.mark.parametrize(
    ("language", "sentences"),
    [
        ("en", ["Dr. Lee paid $3.50 for it.", "Was it worth it?", "Hardly."]),
        ("zh", ["今天下雨。", "你带伞了吗？", "快走！"]),
        ("ja", ["雨が降っています。", "傘はありますか？", "急ぎましょう。"]),
        ("ar", ["هل أنت بخير؟", "نعم، أنا بخير.", "شكرا لك."]),
        ("hi", ["यह घर है।", "वह क्या है?", "वह पेड़ है।"]),
    ],
)
def test_sentences_end_where_each_script_ends_them(language, sentences):
    space = "" if language in ("zh", "ja") else " "
    assert [part.strip() for part in split_sentences(space.join(sentences), language)] == sentences
    assert [part.strip() for part in split_sentences(space.join(sentences * 900), language)] == sentences * 900


@QUICK
@given(
    text=TEXT,
    repeats=st.sampled_from([1, 1, 300]),
    language=st.sampled_from(["en", "de", "zh", "ja", "ar", "hi", "ru"]),
)
def test_splitting_loses_no_character(text, repeats, language):
    sentences = split_sentences(text * repeats, language)
    assert "".join("".join(sentences).split()) == "".join((text * repeats).split())
    assert max(sentence_ends(text * repeats, sentences), default=0) == len((text * repeats).rstrip())


@pytest.mark.parametrize("space", ["\xa0", "\u2009", "\u3000", "\x85", " \xa0"])
def test_any_space_may_stand_between_a_capital_and_its_point(space):
    text = "It rained. They took vitamin C . It helps."
    expected = [sentence.replace(" .", f"{space}.") for sentence in split_sentences(text, "en")]
    assert split_sentences(text.replace(" .", f"{space}."), "en") == expected and len(expected) > 1
