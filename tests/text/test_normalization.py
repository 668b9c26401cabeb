import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertscale import api
from bertscale.errors import UserError
from bertscale.text.encoding import CorpusEncoder
from bertscale.text.tokenizer import load_tokenizer
from tests.text.vocabularies import COMPOSED, DECOMPOSED, TURKISH, ids_of, texts_of, train


@pytest.mark.parametrize("algorithm", ["wordpiece", "bpe", "unigram"])
@pytest.mark.parametrize(
    ("options", "text", "expected"),
    [
        (
            "normalize=nfc lowercase=true",
            texts_of(DECOMPOSED)[0].replace(".", ""),
            texts_of(COMPOSED)[0].replace(".", "").lower(),
        ),
        ("normalize=nfkc lowercase=false", "\ufb01n \uff21\u00b2 e\u0301", "fin A2 \u00e9"),
        ("language=tr", "\u0130LK I\u0307LK IRMAK", "ilk ilk \u0131rmak"),
        ("language=el", "ΣΟΦΟΣ Σ ΟΔΟΣ", "ΣΟΦΟΣ Σ ΟΔΟΣ".lower()),
        ("strip_accents=true normalize=nfc lowercase=true", "Caf\u00e9 cafe\u0301", "cafe cafe"),
        ("lowercase=false", "Caf\u00e9 cafe\u0301", "Caf\u00e9 cafe\u0301"),
    ],
    ids=["nfc", "nfkc", "turkish", "greek", "accents", "nothing"],
)
def test_transformers_normalizes_as_the_settings_say(tmp_path, algorithm, options, text, expected):
    stock = train(tmp_path, [text], f"algorithm={algorithm}", *options.split())
    assert stock.decode(ids_of(stock, text)) == expected
    assert ids_of(stock, text) == ids_of(stock, expected)
    stock.save_pretrained(tmp_path / "saved again")
    ours = load_tokenizer(str(tmp_path / "saved again"))
    assert CorpusEncoder(ours).encode([text])[0].tolist() == ids_of(stock, text)


@pytest.fixture(scope="module")
def turkish_wordpiece(tmp_path_factory):
    folder = tmp_path_factory.mktemp("turkish")
    stock = train(folder, [*texts_of(TURKISH, COMPOSED), "\u2260 = fi"], "language=tr", "normalize=nfkc")
    return CorpusEncoder(load_tokenizer(str(folder / "tokenizer"))), stock


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from([*" Ii.=e\u0130\u0131\u0307\u0338\u0301\xa0\xa8\ufb01\u200c", "lk"])).map("".join))
def test_a_normalized_wordpiece_is_still_encoded_a_word_at_a_time(turkish_wordpiece, text):
    encoder, stock = turkish_wordpiece
    assert not encoder.reads_spaces
    for form in (text, unicodedata.normalize("NFD", text)):
        assert encoder.encode([form])[0].tolist() == ids_of(stock, form)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("input=corpus language=tr lowercase=false", "only says how to lower-case"),
        ("base=tokenizer add=words normalize=nfc", "leave algorithm=, normalize= and language= out"),
        ("base=tokenizer add=words algorithm=bpe", "leave algorithm=, normalize= and language= out"),
    ],
)
def test_a_setting_that_could_have_no_effect_is_refused(tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        api.vocab(*options.split(), output=tmp_path / "v")
