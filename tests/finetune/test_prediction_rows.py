"""What joins a prediction to the user's file: its row, its gold label and the file's other columns."""

import csv
import datetime
import decimal
import json
import random

import pyarrow as pa
import pytest
from pyarrow import parquet

from bertscale import api
from tests.finetune.made_up import prepared, read, read_jsonl, write_jsonl

LABELS = ("happy", "sad")


@pytest.fixture
def predict(model, tmp_path):
    def run(*inputs, init=None, **settings):
        init = init or model("bert", "sequence", LABELS)
        api.predict(init=init, input=list(inputs), output=tmp_path / "out.jsonl", batch_size=1, **settings)
        return read_jsonl(tmp_path / "out.jsonl")

    return run


def write(path, text):
    path.write_text(text)
    return path


@pytest.mark.parametrize("seed", range(5))
def test_held_out_rows_are_those_of_the_csv_module_whatever_was_passed_over(model, tmp_path, seed):
    rng, header, file = random.Random(seed), ["text", "label", "note"], tmp_path / "rows.csv"
    rows = [[f"we saw {number}", rng.choice([*LABELS, "unknown"]), f"two\nlines {number}"] for number in range(60)]
    for extra in [[], ["", "", ""], header] * 3:
        rows.insert(rng.randint(1, len(rows)), extra)
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])
    data = prepared(model(), "task=classify", "skip_labels=[unknown]", "holdout=0.5", train_file=file)
    items, table = data.evals["dev"].items, list(csv.DictReader(file.read_text().splitlines(keepends=True)))
    assert len(items) > 10
    for item in items:
        assert table[item.origin.row] == {"text": item.text, "label": item.gold, **item.origin.other_columns}


def test_rows_count_lines_of_plain_text_sentences_and_questions(tmp_path):
    def rows(*arguments, **settings):
        return [item.origin.row for item in read(*arguments, **settings)]

    assert rows(write(tmp_path / "a.txt", "we saw\n\n\nit in\n"), "classify", labelled=False) == [0, 3]
    assert rows(write(tmp_path / "a.conll", "Bo B-PER\nsaw O\n\n\nOslo B-LOC\n"), "ner") == [0, 1]
    paragraph = {"context": "Bo", "qas": [{"question": "who?", "answers": []}] * 2}
    nested = json.dumps({"data": [{"paragraphs": [paragraph, paragraph]}]})
    assert rows(write(tmp_path / "a.json", nested), "squad2") == [0, 1, 2, 3]


def test_each_of_several_files_counts_its_own_rows_and_has_gold_where_it_has_labels(predict, tmp_path):
    lines = "".join(f"we saw {number},{LABELS[number % 2]},{number}\n" for number in range(20))
    first = write(tmp_path / "a.csv", f"text,label,score\nit,,x\nday,never seen,y\n{lines}")
    second = write_jsonl(tmp_path / "b.jsonl", [{"text": "rain"}])
    found = predict(first, second)
    assert [row["id"] for row in found] == list(range(23))
    assert [(row["file"], row["row"]) for row in found] == [*((str(first), row) for row in range(22)), (str(second), 0)]
    assert [row.get("gold") for row in found] == [None, "never seen", *LABELS * 10, None]
    assert found[1]["columns"] == {"score": "y"} and 0.5 <= found[1]["score"] <= 1
    assert list(found[-1]) == ["id", "file", "row", "text", "label", "score", "scores"]


def test_a_label_that_cannot_be_read_costs_no_prediction(predict, tmp_path, messages):
    rows = [{"text": "we", "label": "sad"}, {"text": "saw", "label": {"a": 1}}]
    found = predict(write_jsonl(tmp_path / "a.jsonl", rows))
    assert [row.get("gold") for row in found] == ["sad", None] and found[1]["columns"] == {"label": {"a": 1}}
    assert "line 2" in messages.text and "have no gold label" in messages.text


def test_the_last_column_of_a_conll_file_is_gold_only_if_it_has_the_models_kind_of_tags(model, predict, tmp_path):
    entities = write(tmp_path / "a.conll", "Bo S-PER\nsaw O\n")
    parts_of_speech = write(tmp_path / "b.conll", "Bo NNP\nsaw VBD\n")
    found = predict(entities, parts_of_speech, init=model("bert", "token", ("O", "B-PER", "I-PER")))
    assert [row.get("gold") for row in found] == [["B-PER", "O"], None]


def test_other_columns_of_any_type_become_strict_json(predict, tmp_path):
    cells = {"on": datetime.date(2020, 1, 2), "price": decimal.Decimal("1.50"), "more": [{"x": float("nan")}]}
    parquet.write_table(pa.Table.from_pylist([{"text": "we", "raw": b"a\xff", **cells}]), tmp_path / "a.parquet")
    [row] = predict(tmp_path / "a.parquet")
    assert row["columns"].pop("raw").startswith("a")
    assert row["columns"] == {"on": "2020-01-02", "price": "1.50", "more": [{"x": None}]}


def test_a_test_set_and_predict_read_gold_as_training_read_labels(model, finetune, predict, tmp_path):
    train = write_jsonl(tmp_path / "a.jsonl", [{"text": f"we {number}", "mood": number % 2} for number in range(8)])
    test = write_jsonl(tmp_path / "b.jsonl", [{"text": "it", "mood": mood} for mood in (1, -1, 0)])
    settings = ["task=classify", "label_field=mood", "label_names=[sad,happy]", "skip_labels=[-1]", "train.epochs=1"]
    finetune(*settings, init=model(), train_file=train, test_file=test, output=tmp_path / "run")
    for found in (read_jsonl(tmp_path / "run/predictions/test.jsonl"), predict(test, init=tmp_path / "run/model")):
        assert [(row["row"], row.get("gold")) for row in found] == [(0, "happy"), (1, None), (2, "sad")]
