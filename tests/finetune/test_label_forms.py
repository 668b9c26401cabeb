import pytest

from tests.finetune.made_up import prepared, write_jsonl
from tests.text.vocabularies import CASES

COMPOSED = "rat\u00e9"
DECOMPOSED = "rate\u0301"


def test_labels_that_look_the_same_are_one_label(model):
    table = CASES / "nfd-not-normalised/labels.csv"
    assert len({line.split(",")[1] for line in table.read_text(encoding="utf-8").splitlines()[1:]}) > 2
    ready = prepared(model(), task="classify", train_file=table, eval_file=table)
    assert ready.head.labels == (COMPOSED, "r\u00e9ussi")
    assert [item.label for item in ready.train.items] == ["r\u00e9ussi", COMPOSED] * 2


@pytest.mark.parametrize(("first", "second"), [(COMPOSED, DECOMPOSED), (DECOMPOSED, COMPOSED)])
def test_a_tag_keeps_the_form_that_the_training_file_has(model, tmp_path, first, second):
    train = write_jsonl(tmp_path / "train.jsonl", [{"tokens": ["we"], "tags": [f"B-{first}"]}])
    dev = write_jsonl(tmp_path / "dev.jsonl", [{"tokens": ["we"], "tags": [f"B-{second}"]}])
    ready = prepared(model(), task="ner", train_file=train, eval_file=dev)
    assert ready.head.labels == ("O", f"B-{first}", f"I-{first}")
    assert ready.evals["dev"].items[0].entities == ready.train.items[0].entities


def test_a_head_is_kept_for_data_that_has_its_labels_in_another_form(model, tmp_path):
    rows = write_jsonl(tmp_path / "train.jsonl", [{"text": "we", "label": label} for label in ("bon", DECOMPOSED)])
    ready = prepared(model("bert", "sequence", (COMPOSED, "bon")), task="classify", train_file=rows, eval_file=rows)
    assert ready.keeps_head
    assert ready.head.labels == (DECOMPOSED, "bon")
