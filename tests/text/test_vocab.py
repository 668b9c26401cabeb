import json

import pytest
from transformers import AutoTokenizer

from bertscale import api
from bertscale.errors import UserError
from bertscale.text.tokenizer import load_tokenizer
from tests.helpers import bertscale
from tests.text.corpora import FORMATS, TOKENIZER, documents, jsonl, write


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("sample_mb", [100, 0.02])
def test_the_same_documents_give_the_same_bytes_in_any_order_format_or_process(tmp_path, sample_mb):
    texts = documents(200)
    options = ["size=300", f"sample_mb={sample_mb}"]
    api.vocab(*options, input=write(tmp_path / "a", jsonl(texts)), output=tmp_path / "first")
    other = write(tmp_path / "b", FORMATS["parquet"](texts[::-1] + texts[:50]))
    done = bertscale("vocab", f"input={other}", f"output={tmp_path / 'second'}", *options)
    assert contents(tmp_path / "first") == contents(tmp_path / "second")
    assert ("Training on 200 distinct" in done.stderr) == (sample_mb == 100)
    tokenizer = load_tokenizer(str(tmp_path / "first"))
    assert (tokenizer.size, len(tokenizer.ordinary_ids)) == (300, 295)
    assert tokenizer.backend.decode(tokenizer.backend.encode(texts[0]).ids) == texts[0].lower()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([], "café हिंदी किताबें 한국어"),
        (["lowercase=false"], "Café हिंदी किताबें 한국어"),
        (["lowercase=false", "strip_accents=true"], "Cafe"),
    ],
)
def test_case_and_accents_are_separate_settings_that_transformers_keeps(tmp_path, options, expected):
    text = "Café हिंदी किताबें 한국어"
    api.vocab("size=200", *options, input=write(tmp_path / "a", jsonl([text])), output=tmp_path / "v")
    loaded = AutoTokenizer.from_pretrained(tmp_path / "v")
    assert loaded.decode(loaded(text).input_ids, skip_special_tokens=True).startswith(expected)


def test_a_large_alphabet_keeps_its_most_frequent_characters_within_size(tmp_path):
    text = "".join(chr(0x4E00 + i) * (2 if i >= 490 else 1) for i in range(500))
    api.vocab(input=write(tmp_path / "a", json.dumps({"text": text})), output=tmp_path / "v", size=100)
    tokens = load_tokenizer(str(tmp_path / "v")).tokens
    assert len(tokens) <= 100
    assert set(text[-20:]) < set(tokens)


def test_words_are_appended_to_a_tokenizer_and_nothing_is_overwritten(tmp_path):
    TOKENIZER.save(tmp_path / "base")
    settings = {"base": tmp_path / "base", "add": write(tmp_path / "w", "\ufeffzyx\r\n\r\nbalk\r\nqq-2\r\n")}
    assert "Added 2 tokens" in api.vocab(**settings, output=tmp_path / "v")
    assert load_tokenizer(str(tmp_path / "v")).tokens == [*TOKENIZER.tokens, "zyx", "qq-2"]
    with pytest.raises(UserError, match="already holds"):
        api.vocab(**settings, output=tmp_path / "base")
    with pytest.raises(UserError, match="either input="):
        api.vocab(base=tmp_path / "base", output=tmp_path / "x")


@pytest.mark.parametrize(("encoding", "setting"), [("utf-16", "auto"), ("cp1252", "cp1252")])
def test_a_word_list_is_decoded_as_a_corpus_is(tmp_path, encoding, setting):
    TOKENIZER.save(tmp_path / "base")
    words = write(tmp_path / "w", "straße\n".encode(encoding))
    api.vocab(base=tmp_path / "base", add=words, encoding=setting, output=tmp_path / "v")
    assert load_tokenizer(str(tmp_path / "v")).tokens[-1] == "straße"
