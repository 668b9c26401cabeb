"""Tags in the forms that people keep them in, and the columns that are read."""

import json
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bertscale import api
from bertscale.finetune.tasks import tagging
from tests.finetune.made_up import CASES, prepared, read, read_jsonl, write_jsonl

WORDS = ["Anna", "Bo", "saw", "Oslo"]
ENTITIES = [("PER", 0, 2), ("LOC", 3, 4)]
TAGS = ["B-PER", "I-PER", "O", "B-LOC"]


def two_sentences(row, header="", between="\n"):
    """`row` is a line's form, of the sentence's number `s`, and the word's number `n`, `word` and `tag`."""
    words = list(enumerate(zip(WORDS, TAGS, strict=True), 1))
    blocks = ["".join(row.format(s=s, n=n, word=word, tag=tag) + "\n" for n, (word, tag) in words) for s in (0, 1)]
    return header + between.join(blocks)


def predicted_as_trained(data):
    """Return the predictions and scores of a model that has learnt every target."""
    targets = [label for example in data.train.encoded.examples for label in example.labels]
    predictions = data.train.encoded.decode(np.eye(len(data.head.labels), dtype=np.float32)[targets])
    return predictions, tagging.score(data.train.items, predictions, data.task)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", two_sentences("{s},{word},{tag}", "sentence_id,words,labels\n", between="")),
        ("a.csv", two_sentences("{s};{word};{tag}", "Export\n\nsentence_id;token;tag\n", between=";;\n")),
        ("a.csv", re.sub(r"S\d\.[234]", "", two_sentences("S{s}.{n},{word},X,{tag}", "Sentence #,Word,POS,Tag\n", ""))),
        ("a.jsonl", two_sentences('{{"sentence_id": {s}, "word": "{word}", "tag": "{tag}"}}', between="")),
        ("a.txt", two_sentences("{word} NNP B-NP {tag}")),
        ("a.tsv", two_sentences("{s}\t{word}\t{tag}", "#\tfrom a page\n", between="\n# another\n")),
        ("a.tsv", two_sentences("{n}\t{word}\t{tag}").replace("1", "#N/A", 1)),
    ],
    ids=["ids", "title", "id in the first row", "JSONL", "CoNLL-2003", "comments", "no comment"],
)
def test_a_word_in_each_row(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [(item.words, item.entities) for item in read(tmp_path / name, "ner")] == [(WORDS, ENTITIES)] * 2
    assert [item.words for item in read(tmp_path / name, "ner", labelled=False)] == [WORDS] * 2


@pytest.mark.parametrize(
    ("row", "setting", "number"),
    [
        ("s{s} {word} {tag}", "text_field", "2"),
        ("doc {word} {tag}", "text_field", "2"),
        ("{s}-{n} {word} {tag}", "text_field", "2"),
        ("{s} {n} {word} {tag}", "text_field", "3"),
        ("{word} {tag} O", "label_field", "2"),
        ("{word} {tag} B-PER", "label_field", "2"),
        ("{word} {tag} NNP", "label_field", "2"),
    ],
)
def test_a_column_in_doubt_is_asked_for(tmp_path, row, setting, number):
    (tmp_path / "a.conll").write_text(two_sentences(row))
    with pytest.raises(api.UserError, match=f"has the columns 1: .* as {setting}="):
        read(tmp_path / "a.conll", "ner")
    item = read(tmp_path / "a.conll", "ner", **{setting: number})[1]
    assert (item.words, item.entities) == (WORDS, ENTITIES)


@pytest.mark.parametrize(("name", "setting"), [("ids.tsv", "text_field=2"), ("commented.tsv", "label_field=3")])
def test_the_columns_that_are_read_are_logged(model, messages, name, setting):
    file = CASES / "conll-wrong-columns" / name
    with pytest.raises(api.UserError, match=setting[:-1]):
        prepared(model(), task="ner", train_file=file)
    data = prepared(model(), setting, task="ner", train_file=file)
    assert data.head.labels == ("O", "B-LOC", "I-LOC", "B-PER", "I-PER")
    assert re.search(r"Columns of .*: words 2 \('(Tomas|Mara)'\), tags .* \('B-PER'\)", messages.text)


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("bare-bio.txt", ("O", "B", "I")),
        ("pos.txt", ("PROPN", "X")),
        ("word-a-row.csv", ("O", "B-LOC", "I-LOC", "B-PER", "I-PER")),
    ],
)
def test_tags_are_learnt_as_the_file_has_them(model, name, labels):
    file = CASES / "tag-schemes" / name
    data = prepared(model(), task="ner", train_file=file, test_file=file, holdout=0)
    predictions, scores = predicted_as_trained(data)
    written = [re.split("[ ,]", line)[-1] for line in file.read_text().splitlines() if line and "labels" not in line]
    assert data.head.labels == labels
    assert [tag for row in predictions for tag in row["tags"]] == written
    assert predictions[0]["entities"][0]["text"].count(" ") == 1  # a first and a last name
    assert set(scores.values()) == {100}
    assert [item.words for item in data.tests["test"].items] == [item.words for item in data.train.items]


def test_plain_tags_are_also_scored_word_by_word(tmp_path):
    (tmp_path / "a.txt").write_text("we PRON\nsaw VERB\nAnna PROPN\nBo PROPN\n")
    scores = tagging.score(read(tmp_path / "a.txt", "ner"), [{"tags": ["PRON", "VERB", "PROPN", "VERB"]}], None)
    assert scores["accuracy"] == 75


def test_a_contraction_in_conllu_is_not_a_word(tmp_path):
    rows = ["1-2 zum _ _ _ _ _ _ _ _", "1 zu zu ADP _ _ 2 case _ _", "2 dem der DET _ _ 0 det _ _"]
    (tmp_path / "a.conllu").write_text("# newdoc\n# text = zum\n" + "\n".join(rows).replace(" ", "\t"))
    with pytest.raises(api.UserError, match="label_field="):
        read(tmp_path / "a.conllu", "ner")
    [item] = read(tmp_path / "a.conllu", "ner", label_field="4")
    assert (item.words, item.plain_tags) == (["zu", "dem"], ["ADP", "DET"])


def test_doccanos_exports_are_read_and_label_studios_names_the_form_to_export(model):
    exports = CASES / "annotation-exports"
    classes = [row["label"][0] for row in read_jsonl(exports / "doccano-labels.jsonl")]
    assert [item.label for item in read(exports / "doccano-labels.jsonl", "classify")] == classes
    predictions, _ = predicted_as_trained(
        prepared(model(), task="ner", train_file=exports / "doccano-spans.jsonl", holdout=0)
    )
    assert [(found["text"], found["label"]) for found in predictions[0]["entities"]] == [
        ("Mara Quill", "PER"),
        ("Lisbon", "LOC"),
    ]
    for task in "classify", "ner":
        with pytest.raises(api.UserError, match="Export the project as JSON-MIN"):
            read(exports / "label-studio.json", task)


SPAN_FORMS = [
    lambda start, end, label: [start, end, label],
    lambda start, end, label: {"start": start, "end": end, "labels": [label]},
    lambda start, end, label: {"start_offset": start, "end_offset": end, "label": label},
]


@pytest.mark.parametrize("encoder", ["bert", "modern-bpe"])
@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(
    parts=st.lists(st.tuples(st.sampled_from(["we", "New York", "zigzag", "😀"]), st.sampled_from("AB-")), max_size=6),
    form=st.sampled_from(SPAN_FORMS),
)
def test_character_spans_come_back_from_their_targets(model, tmp_path_factory, encoder, parts, form):
    text = ""
    spans = []
    for words, label in [*parts, ("Bo", "A")]:
        spans += [(len(text), len(text) + len(words), label)] * (label != "-")
        text += f"{words} "
    with_spaces = [form(start, end + 1, label) for start, end, label in reversed(spans)]
    file = write_jsonl(tmp_path_factory.getbasetemp() / "spans.jsonl", [{"text": text, "label": with_spaces}])
    data = prepared(model(encoder), task="ner", train_file=file, holdout=0, max_length=8)
    [prediction], scores = predicted_as_trained(data)
    assert [(found["start"], found["end"], found["label"]) for found in prediction["entities"]] == spans
    assert scores["f1"] == 100


def test_a_span_inside_a_token_is_counted(model, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "Annas day", "label": [[0, end, "PER"]]} for end in (3, 4, 5)])
    assert prepared(model(), task="ner", train_file=file, holdout=0).summary()["train"]["entity_inside_word"] == 1


@pytest.mark.parametrize(
    ("label", "message"),
    [
        ([[0, 7, "A"], [5, 7, "B"]], "its entities 'Anna Bo' and 'Bo' overlap"),
        ([[5, 9, "A"]], "its span from 5 to 9 holds no word of its 7 characters"),
        ([{"start": 0, "end": 2, "text": "Bo", "label": "A"}], "its entity 'Bo' is not at offset 0"),
        (["B-A", "I-A"], "it has B-A for an entity"),
        ("happy", "its 'text' is read as one word, and nothing says where a sentence ends"),
    ],
)
def test_bad_spans_are_refused(tmp_path, label, message):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "Anna Bo", "label": label}))
    with pytest.raises(api.UserError, match=f"line 1: {message}"):
        read(tmp_path / "a.jsonl", "ner")


@pytest.mark.parametrize(
    ("tags", "label"), [("B-LOC M-LOC E-LOC O S-LOC", "LOC"), ("B M E O S", "entity"), ("B- M- E- O S-", "entity")]
)
def test_a_middle_tag_continues_an_entity(model, tmp_path, tags, label):
    (tmp_path / "a.txt").write_text("".join(f"{word} {tag}\n" for word, tag in zip("abcde", tags.split(), strict=True)))
    for init in model(), model("bert", "token", ("O", "B-LOC", "M-LOC", "E-LOC", "S-LOC")):
        [found], _ = predicted_as_trained(prepared(init, task="ner", train_file=tmp_path / "a.txt", holdout=0))
        assert [(one["label"], one["start"], one["end"]) for one in found["entities"]] == [(label, 0, 3), (label, 4, 5)]


def test_entity_types_that_are_spelt_in_two_ways_are_asked_about(model, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", [{"text": "Bo", "label": [[0, 2, label]]} for label in ("PER", "per")])
    with pytest.raises(api.UserError, match="line 2: its label is 'per', and an earlier one is 'PER'"):
        prepared(model(), task="ner", train_file=file, holdout=0)
    assert len(prepared(model(), "label_names=[PER,per]", task="ner", train_file=file, holdout=0).head.labels) == 5
