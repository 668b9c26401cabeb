"""`api.Predictor`, a model that stays loaded."""

import shutil

import pytest

from bertscale import api
from tests.stored.calls import assert_includes

TEXTS = ["we saw Anna in New York", "rain", "one day of rain in Oslo"]
MASKED = ["we saw [MASK] in [MASK]", "[MASK]", "one day of [MASK] in Oslo"]
LABELS = ("B-PER", "O", "B-LOC")


@pytest.mark.parametrize(
    ("head", "texts", "pairs"),
    [
        ((), MASKED, None),
        (("sequence", LABELS), TEXTS, None),
        (("sequence", ("score",)), TEXTS, TEXTS[::-1]),
        (("token", LABELS), TEXTS, None),
        (("span",), ["who?", "what?", "where?"], TEXTS),
    ],
    ids=["masks", "classes", "pairs", "entities", "questions"],
)
def test_a_list_gets_what_predict_gives_each_text_and_no_file_is_read_again(model, tmp_path, head, texts, pairs):
    folder = shutil.copytree(model("bert", *head), tmp_path / "model")
    asked = zip(texts, pairs or [None] * len(texts), strict=True)
    expected = [api.predict(init=folder, text=text, pair=pair, top_k=2) for text, pair in asked]
    predictor = api.Predictor("batch_size=2", init=folder, top_k=2)
    shutil.rmtree(folder)

    found = predictor(iter(texts), pairs)
    assert_includes(found, expected)
    assert_includes(expected, found)
    assert predictor(texts, pairs) == found
    assert predictor([]) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a [MASK]"], "texts should be a list of texts, not one str"),
        ([["a [MASK]", float("nan")]], r"texts\[1\] is a float"),
        ([[("a", "b")]], "Give the second texts as pairs="),
        ([["a [MASK]", "b"]], r"texts\[1\]: There is no \[MASK\]"),
        ([["a [MASK]"], []], "1 texts and 0 pairs"),
        ([["a [MASK]"], ["b"]], "takes one text"),
        ([["\ud800 [MASK]"]], "not valid Unicode"),
    ],
)
def test_a_bad_text_is_named(model, arguments, message):
    with pytest.raises(api.UserError, match=message):
        api.Predictor(init=model("bert"))(*arguments)


@pytest.mark.parametrize("word", ["text=a", "output=a", "text_field=a", "format=csv", "encoding=cp1252"])
def test_a_setting_that_a_kept_model_would_ignore_is_refused(word):
    with pytest.raises(api.UserError, match=word.partition("=")[0] + "="):
        api.Predictor("init=model", word)
