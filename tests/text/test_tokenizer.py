import json

import numpy as np
import pytest
from transformers import AutoTokenizer, BertTokenizer

from bertscale.errors import UserError
from bertscale.text.tokenizer import load_tokenizer
from tests.helpers import BERT_BASE, BERT_TINY, MODERNBERT

TEXT = "Café Ünïcode, 中文 and हिन्दी: a [MASK] of Remdesivir's remdesivirs, SARS-CoV-2.\u2028End"
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


@pytest.mark.parametrize("source", [BERT_TINY, BERT_BASE, "google-bert/bert-base-cased", MODERNBERT])
def test_ids_equal_those_of_transformers_before_and_after_saving(source, tmp_path):
    ours, expected = load_tokenizer(source), AutoTokenizer.from_pretrained(source)
    ours.save(tmp_path)
    assert ours.backend.encode(TEXT, "B").ids == expected(TEXT, "B").input_ids
    assert AutoTokenizer.from_pretrained(tmp_path)(TEXT, "B") == expected(TEXT, "B")
    assert (ours.size, ours.mask_id, ours.pad_id) == (len(expected), expected.mask_token_id, expected.pad_token_id)
    assert load_tokenizer(str(tmp_path)).fingerprint == ours.fingerprint


def test_the_fingerprint_follows_behaviour_and_not_files(tmp_path):
    tiny = load_tokenizer(BERT_TINY)
    tiny.save(tmp_path)
    AutoTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path / "resaved")
    sources = [BERT_BASE, tmp_path / "vocab.txt", tmp_path / "tokenizer.json", tmp_path / "resaved"]
    assert {load_tokenizer(str(source)).fingerprint for source in sources} == {tiny.fingerprint}
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true, "strip_accents": false}')
    accented = load_tokenizer(str(tmp_path))
    assert accented.fingerprint != tiny.fingerprint
    assert accented.backend.encode(TEXT).ids == BertTokenizer.from_pretrained(tmp_path)(TEXT).input_ids


def test_new_words_come_last_and_match_whole_words_only(tmp_path):
    base = load_tokenizer(BERT_TINY)
    wider = base.with_words(["Remdesivir", "remdesivir", "the", "SARS-CoV-2"])
    wider.save(tmp_path)
    ids = wider.backend.encode(TEXT).ids
    assert wider.size == 30524
    assert [index for index in ids if index >= 30522] == [30522, 30523]
    assert wider.backend.encode("remdesivirs").ids == base.backend.encode("remdesivirs").ids
    assert AutoTokenizer.from_pretrained(tmp_path)(TEXT).input_ids == ids
    for source in (tmp_path, tmp_path / "vocab.txt"):
        assert load_tokenizer(str(source)).fingerprint == wider.fingerprint
    assert wider.extends(base) and base.extends(base)
    assert not base.extends(wider) and not wider.extends(base.with_words(["zzzq"]))
    with pytest.raises(UserError, match="not one word"):
        base.with_words(["two words"])


def test_under_bpe_a_word_that_running_text_has_as_one_token_keeps_it():
    base, text = load_tokenizer(MODERNBERT), "Remdesivir for a carcinoma, or Remdesivir"
    wider = base.with_words(["carcinoma", "Remdesivir"])
    ids = wider.backend.encode(text, add_special_tokens=False).ids
    assert wider.tokens[base.size :] == ["ĠRemdesivir", "Remdesivir"]
    assert ids[3] == AutoTokenizer.from_pretrained(MODERNBERT).convert_tokens_to_ids("Ġcarcinoma")
    assert (ids[0], ids[-1]) == (base.size + 1, base.size) and wider.decode(ids) == text


@pytest.mark.parametrize("source", [BERT_BASE, MODERNBERT])
def test_words_start_where_berts_own_rules_start_them(source):
    text = "Unaffable (Zürich's well-known “café”)\nsaw हिन्दी, Достоевский; 龘中。 End"
    tokenizer = load_tokenizer(source)
    encoded = tokenizer.backend.encode(text, add_special_tokens=False)
    starts = [encoded.offsets[index][0] for index in np.flatnonzero(tokenizer.word_starts(np.array(encoded.ids)))]
    words = [text[start:end].strip() for start, end in zip(starts, [*starts[1:], None], strict=True)]
    expected = "Unaffable ( Zürich ' s well - known “ café ” ) saw हिन्दी , Достоевский ; 龘 中 。 End"
    if source == MODERNBERT:  # each of these is one token
        expected = expected.replace("' s", "'s").replace("” )", "”)")
    assert list(filter(None, words)) == expected.split()


def test_crlf_and_a_line_separator_token_shift_no_id(tmp_path):
    (tmp_path / "vocab.txt").write_bytes("\r\n".join([*SPECIALS, "\u2028", "##\u2028", "cat", "##s", ""]).encode())
    ids = load_tokenizer(str(tmp_path / "vocab.txt")).backend.encode("Cats").ids
    assert ids == [2, 7, 8, 3] == BertTokenizer.from_pretrained(tmp_path)("Cats").input_ids
    (tmp_path / "vocab.txt").write_text(" \n".join([*SPECIALS, "cat", "##s", " "]))
    assert load_tokenizer(str(tmp_path / "vocab.txt")).tokens == [*SPECIALS, "cat", "##s"]


def test_special_tokens_may_have_other_names_and_places(tmp_path):
    (tmp_path / "vocab.txt").write_text("cat\n<gap>\n</s>\n<s>\n<unk>\n<pad>\n")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"mask_token": "<gap>"}))
    assert load_tokenizer(str(tmp_path)).backend.encode("cat <gap> dog").ids == [3, 0, 1, 4, 2]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("vocab.txt", "\n".join([*SPECIALS, "a", "b", "a"]), "line 8 repeats the token 'a' of line 6"),
        ("vocab.txt", "\n".join(SPECIALS[:4]), r"has no \[MASK\]"),
        ("tokenizer.json", "{", "cannot be read as a tokenizer"),
        ("notes.md", "", r"no tokenizer\.json or vocab\.txt"),
    ],
)
def test_a_faulty_tokenizer_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        load_tokenizer(str(tmp_path))
