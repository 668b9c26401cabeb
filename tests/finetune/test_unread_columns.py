import pytest

from tests.finetune.made_up import CASES, moods, prepared, questions, write_jsonl

WARNING = "holds text too, and is not used"


def test_a_second_text_is_named_until_it_is_read(model, messages):
    file = CASES / "pair-dropped/train.csv"
    assert prepared(model(), train_file=file, text_field="question", pair_field="sentence").task.has_pairs
    assert WARNING not in messages.text
    assert not prepared(model(), train_file=file).task.has_pairs
    assert f"The column 'question' of {file} {WARNING}" in messages.text


@pytest.mark.parametrize(
    ("cell", "is_text"), [("他在哪里工作？", True), ("2024-01-31 10:00 +01", False), ("https://example.org/a", False)]
)
def test_only_prose_counts_as_text(model, tmp_path, messages, cell, is_text):
    prepared(model(), train_file=write_jsonl(tmp_path / "a.jsonl", [row | {"more": cell} for row in moods(9)]))
    assert (WARNING in messages.text) == is_text


def test_the_columns_of_questions_and_of_a_test_set_are_logged_too(model, tmp_path, messages):
    train, test = (write_jsonl(tmp_path / name, questions(4)) for name in ("a.jsonl", "b.jsonl"))
    prepared(model(), task="squad2", train_file=train, test_file=test)
    assert f"Columns of {train}: question 'question', context 'context', answers 'answers'" in messages.text
    assert f"Columns of {test}: question 'question', context 'context', id 'id'" in messages.text
