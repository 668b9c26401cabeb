"""`bertscale predict`, with models that `transformers` wrote."""

import json
import shutil

import pytest
import transformers

from bertscale import api
from tests.finetune.made_up import moods, read_jsonl, write_jsonl
from tests.text.corpora import FORMATS, write

MOODS, TAGS = ("unsure", "happy", "sad"), ("B-PER", "I-LOC", "O", "I-PER", "B-LOC")


def test_files_are_predicted_in_input_order_across_chunks(model, tmp_path):
    folder, texts = model("bert", "sequence", MOODS), [row["text"] for row in moods(70)]
    (tmp_path / "z.txt").write_text("\n".join(texts[:40]))
    write_jsonl(tmp_path / "a.jsonl", [{"text": text, "id": f"r{i}"} for i, text in enumerate(texts[40:])])
    api.predict(init=folder, input=[tmp_path / "z.txt", tmp_path / "a.jsonl"], output=tmp_path / "out", batch_size=2)
    found = read_jsonl(tmp_path / "out")
    assert [row["id"] for row in found] == [*range(40), *(f"r{i}" for i in range(30))]
    assert [row["text"] for row in found] == texts
    stock = transformers.pipeline("text-classification", str(folder))(texts, batch_size=70)
    assert [row["label"] for row in found] == [row["label"] for row in stock]
    assert [row["score"] for row in found] == pytest.approx([row["score"] for row in stock], abs=1e-4)


@pytest.mark.parametrize("encoder", ["bert", "modern-bpe"])
def test_entities_in_running_text_are_spans_of_it_and_those_of_its_words(model, tmp_path, encoder):
    folder, text = model(encoder, "token", TAGS), "we saw Anna in New York zigzag one day of rain in Oslo"
    running = api.predict(init=folder, text=text, max_length=8)["entities"]
    file = write_jsonl(tmp_path / "in.jsonl", [{"tokens": text.split()}, {"tokens": []}])
    api.predict(init=folder, input=file, output=tmp_path / "out", max_length=8)
    by_word, empty = read_jsonl(tmp_path / "out")
    assert running and not empty["entities"]
    assert [(e["label"], text[e["start"] : e["end"]]) for e in running] == [
        (e["label"], e["text"]) for e in by_word["entities"]
    ]


def test_white_space_is_never_tagged_as_a_word(model):
    found = api.predict(init=model("modern-bpe", "token", ("B-PER", "B-LOC")), text=" we  saw \n\n Anna ")["entities"]
    assert [entity["text"] for entity in found] == ["we", "saw", "Anna"]


def test_the_null_threshold_decides_between_the_best_span_and_no_answer(model):
    asked = {"init": model("bert", "span"), "text": "where?", "pair": "we saw it in Oslo"}
    always = api.predict(**asked)
    assert always["answer"] == asked["pair"][always["start"] : always["end"]] != ""
    assert api.predict(**asked, null_threshold=always["null_margin"] + 0.01) == always
    none = api.predict(**asked, null_threshold=always["null_margin"] - 0.01)
    assert (none["answer"], none["start"], none["best_span"]) == ("", None, always["answer"])


@pytest.mark.parametrize("encoder", ["bert", "modern-bpe"])
def test_masks_are_filled_as_the_stock_pipeline_fills_them(model, encoder):
    text, fill = "we saw [MASK] day", transformers.pipeline("fill-mask", str(model(encoder)))
    size = fill.model.config.vocab_size
    found, stock = api.predict(init=model(encoder), text=text, top_k=size), fill(text, top_k=size)
    assert found["filled"] == stock[0]["sequence"]
    best = {guess["token_str"].strip(): guess["score"] for guess in reversed(stock)}
    assert {word: found["masks"][0][word] for word in ("we", "day")} == pytest.approx(
        {word: best[word] for word in ("we", "day")}, rel=1e-3
    )


@pytest.mark.parametrize(
    ("task", "name", "content"),
    [
        ({"name": "classify", "text_field": "review"}, "in.csv", "text,review\nno,we saw it in one day of rain\n"),
        ({"name": "cola"}, "in.txt", "we saw it in one day of rain\n"),
    ],
)
def test_a_fine_tuned_model_remembers_its_columns_and_length(model, tmp_path, messages, task, name, content):
    folder = shutil.copytree(model("bert", "sequence", MOODS), tmp_path / "model")
    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields | {"bertscale_task": task | {"max_length": 8}}))
    (tmp_path / name).write_text(content)
    api.predict(init=folder, input=tmp_path / name, output=tmp_path / "out")
    [found] = read_jsonl(tmp_path / "out")
    assert found["scores"] == pytest.approx(api.predict(init=folder, text="we saw it in one day")["scores"])
    assert "1 of the 1 records of the input were cut short" in messages.text


@pytest.mark.parametrize("form", ["arrow", "arrow stream", "json strings", "wikiextractor"])
def test_the_formats_of_a_corpus_can_be_predicted(model, tmp_path, form):
    file = write(tmp_path / "in", FORMATS[form](["we saw it", "one day"]))
    api.predict(init=model("bert", "sequence", MOODS), input=file, output=tmp_path / "out")
    assert [row["text"].strip() for row in read_jsonl(tmp_path / "out")] == ["we saw it", "one day"]


@pytest.mark.parametrize(
    ("content", "setting", "value", "text"),
    [
        ("Отличный фильм\n".encode("utf-16-le"), "encoding", "utf-16-le", "Отличный фильм"),
        ("id,type,message\n1,text,Great film\n", "text_field", "message", "Great film"),
        ("<html> is a tag\n", "format", "text", "<html> is a tag"),
    ],
)
def test_a_file_that_leaves_a_doubt_names_the_setting_that_settles_it(model, tmp_path, content, setting, value, text):
    given = {"init": model("bert", "sequence", MOODS), "input": write(tmp_path / "in", content)}
    with pytest.raises(api.UserError, match=f"{setting}="):
        api.predict(**given, output=tmp_path / "out")
    api.predict(f"{setting}={value}", **given, output=tmp_path / "out")
    assert [row["text"] for row in read_jsonl(tmp_path / "out")] == [text]


def test_a_refusal_writes_nothing_and_overwrites_nothing(model, tmp_path):
    file, folder = tmp_path / "in.csv", model("bert", "sequence", MOODS)
    file.write_text(content := "id,text\n" + "1,we\n" * 40 + "2,we,saw\n")
    with pytest.raises(api.UserError, match=r"in\.csv, line 42: it has 3 cells"):
        api.predict(init=folder, input=file, output=tmp_path / "out", batch_size=1)
    with pytest.raises(api.UserError, match="exists"):
        api.predict(init=folder, input=file, output=file)
    assert list(tmp_path.iterdir()) == [file] and file.read_text() == content


@pytest.mark.parametrize(
    ("shape", "words", "message"),
    [
        (("span",), ["text=where?"], "Give the passage that holds the answer as pair="),
        (("token", TAGS), ["text=a", "pair=b"], "takes one text"),
        (("masked",), ["text=a"], r"There is no \[MASK\]"),
        (("masked",), ["input=a.csv"], "needs either text=, or input=FILE and output="),
    ],
)
def test_settings_that_do_not_suit_the_model_are_refused(model, shape, words, message):
    with pytest.raises(api.UserError, match=message):
        api.predict(*words, init=model("bert", *shape))
