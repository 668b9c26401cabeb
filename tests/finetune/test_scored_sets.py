"""What is scored and how: with the model's own settings, on a test set too, and with any leak marked."""

import json
import sys

import pytest
from sklearn import metrics

from bertscale import api, cli
from tests.finetune import made_up
from tests.finetune.made_up import prepared, read_jsonl, write_jsonl
from tests.shipping.cards import read_card

NUMBERS = {"happy": 0, "sad": 1, "unsure": 2}


def reviews(count, seed):
    """The word that decides comes after more tokens than the default length keeps."""
    rows = made_up.moods(count, seed)
    return [
        {"body": f"{seed} {n} " + "we " * 130 + row["text"], "mood": NUMBERS[row["label"]]}
        for n, row in enumerate(rows)
    ]


@pytest.fixture(scope="module")
def run(finetune, tmp_path_factory):
    """Half of its dev set is from its training set, in capitals, and two rows of its test set have no label."""
    folder = tmp_path_factory.mktemp("scored")
    train = reviews(16, 0)
    write_jsonl(folder / "train.jsonl", train)
    write_jsonl(folder / "dev.jsonl", [row | {"body": row["body"].upper()} for row in train[:4]] + reviews(4, 1))
    write_jsonl(folder / "test.jsonl", reviews(12, 2) + [row | {"mood": -1} for row in reviews(2, 3)])
    init = made_up.save_model(folder / "init", positions=256, hidden_dropout_prob=0.3, attention_probs_dropout_prob=0.0)
    words = ["text_field=body", "label_field=mood", "label_names=[happy,sad,unsure]", "skip_labels=[-1]"]
    finetune(*words, "max_length=192", "train.epochs=1", init=init, data=folder, output=folder / "run")
    return folder / "run"


def test_a_labelled_test_set_is_scored(run):
    results = json.loads((run / "results.json").read_text())
    rows = [row for row in read_jsonl(run / "predictions/test.jsonl") if "gold" in row]
    gold, predicted = ([row[key] for row in rows] for key in ("gold", "label"))
    assert results["test_examples"] == len(rows) == 12
    assert results["test_accuracy"] == pytest.approx(100 * metrics.accuracy_score(gold, predicted))
    assert results["test_f1"] == pytest.approx(100 * metrics.f1_score(gold, predicted, average="macro"))


def test_a_model_is_scored_as_it_was_fine_tuned(run, finetune, tmp_path):
    placeholders = write_jsonl(tmp_path / "a.jsonl", [row | {"mood": 0} for row in reviews(3, 4)])
    files = {"eval_file": run.parent / "test.jsonl", "test_file": placeholders}
    results = finetune("train.epochs=0", init=run / "model", output=tmp_path / "scored", **files)
    assert results["data"]["dev"] == {"records": 12, "examples": 12, "skipped": 2}
    assert "test_accuracy" not in results and "optimistic" not in results
    expected = read_jsonl(run / "predictions/test.jsonl")
    for row, before in zip(read_jsonl(tmp_path / "scored/predictions/dev.jsonl"), expected, strict=False):
        assert (row["gold"], row["scores"]) == (before["gold"], pytest.approx(before["scores"], abs=1e-5))
    tuned, copy = (json.loads((folder / "model/config.json").read_text()) for folder in (run, tmp_path / "scored"))
    assert copy["bertscale_task"] == tuned["bertscale_task"]
    assert (copy["hidden_dropout_prob"], copy["attention_probs_dropout_prob"]) == (0.3, 0.0)


@pytest.mark.parametrize(
    ("words", "length"),
    [([], 192), (["max_length=64"], 64), (["train.epochs=0", "max_length=64"], 64), (["task=regress"], 128)],
)
def test_the_length_is_the_users_or_else_the_models_for_the_same_task(run, words, length):
    data = prepared(run / "model", *words, "text_field=body", "label_field=mood", train_file=run.parent / "train.jsonl")
    assert (data.task.max_length, data.task.stride) == (length, length // 3)


def test_a_models_way_of_answering_is_kept(model, finetune, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", made_up.questions(6))
    settings = {"max_length": 32, "stride": 5, "max_answer_length": 2, "null_threshold": -3.0}
    words = ["task=squad2", "train.epochs=0"]
    finetune(*words, init=model("bert", "span"), eval_file=file, output=tmp_path / "run", **settings)
    task = prepared(tmp_path / "run/model", *words, eval_file=file).task
    assert {name: getattr(task, name) for name in settings} == settings
    assert prepared(model("bert", "span"), *words, eval_file=file).task.null_threshold == 0


def test_dev_rows_that_were_trained_on_are_counted_and_marked(run):
    results = json.loads((run / "results.json").read_text())
    assert results["data"]["dev"]["also_in_train"] == 4 and "also_in_train" not in results["data"]["test"]
    card = read_card(run / "model").text
    assert "4 of the 8 records of dev are also in the training data" in results["optimistic"]
    assert "4 of the 8 records of `dev` are also in the training data" in card and "held-out" not in card
    assert results["optimistic"] in api.report(run=run).read_text().replace("&#39;", "'")


@pytest.mark.parametrize(
    ("task", "row", "change"),
    [
        ("regress", made_up.ratings(1)[0], {"pair": "so"}),
        ("squad2", made_up.questions(1)[0], {"question": "we?"}),
        ("ner", {"tokens": ["Anna", "saw"], "tags": ["B-PER", "O"]}, {"tokens": ["Bo", "saw"]}),
    ],
)
def test_a_record_is_the_same_only_if_all_its_texts_are(model, tmp_path, messages, task, row, change):
    write_jsonl(tmp_path / "train.jsonl", [row])
    write_jsonl(tmp_path / "dev.jsonl", [row | change])
    write_jsonl(tmp_path / "test.jsonl", [row | change, row])
    data = prepared(model(), task=task, data=tmp_path)
    assert [split.also_in_train for split in data.sets.values()] == [0, 0, 1]
    assert "1 of the 2 records of test are also in the training data" in messages.text


def test_a_terminal_gets_a_summary_and_a_pipe_the_json(run, monkeypatch, capsys):
    results = json.loads((run / "results.json").read_text())
    monkeypatch.setitem(cli.COMMANDS, "finetune", lambda *words: results)
    assert cli._dispatch(["finetune"]) == results
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    lines = cli._dispatch(["finetune"]).splitlines()
    assert len(lines) < 15 and results["optimistic"] in lines
    assert float(dict(line.split()[:2] for line in lines)["test_f1"]) == pytest.approx(results["test_f1"], abs=0.01)
