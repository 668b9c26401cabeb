"""Each kind of vocabulary, from the corpus to a fine-tuned model that `transformers` runs."""

import pytest
import torch
from transformers import AutoTokenizer

from bertscale import api
from tests import tiny
from tests.finetune import made_up
from tests.text.corpora import documents, jsonl, write
from tests.text.vocabularies import TURKISH, texts_of

TEXT = "\u0130LK IRMAK I\u0307lk,  zigzag\nน้ำ"
QUICK = {("bpe", "paper"), ("unigram", "fast")}
CASES = [
    pytest.param(algorithm, recipe, marks=() if (algorithm, recipe) in QUICK else pytest.mark.long)
    for algorithm in ("wordpiece", "bpe", "unigram")
    for recipe in ("paper", "fast")  # BERT and ModernBERT
]


@pytest.mark.parametrize(("algorithm", "recipe"), CASES)
def test_a_vocabulary_lasts_through_training_export_and_fine_tuning(tmp_path, ranks, algorithm, recipe):
    corpus = write(tmp_path / "corpus", jsonl([*documents(20), *texts_of(TURKISH), " ".join(made_up.WORDS * 2)]))
    api.vocab("size=400", "normalize=nfc", "language=tr", algorithm=algorithm, input=corpus, output=tmp_path / "v")
    shards = tmp_path / "shards"
    api.shard(
        "whole_word=true", "max_length=32", "dupe_factor=1", input=corpus, tokenizer=tmp_path / "v", output=shards
    )
    training = [*tiny.SETTINGS, "model.hidden_size=24", f"recipe={recipe}", "objective.masks=word", "train.steps=2"]
    ranks(1).each(api.train, *training, data=shards, output=tmp_path / "run")
    exported = api.export(run=tmp_path / "run", output=tmp_path / "exported")
    task = made_up.write_task(tmp_path / "task", "classify", train=16, dev=4)
    tuning = [*made_up.SETTINGS, "task=classify", "train.epochs=1", "max_length=32", f"data={task}"]
    ranks(1).each(api.finetune, *tuning, init=exported, output=tmp_path / "tuned")

    ids = AutoTokenizer.from_pretrained(tmp_path / "v")(TEXT.replace("\u0130LK IRMAK", "ilk \u0131rmak")).input_ids
    assert AutoTokenizer.from_pretrained(exported)(TEXT).input_ids == ids
    model, tokenizer = made_up.load_stock(tmp_path / "tuned/model", "sequence")
    assert tokenizer(TEXT).input_ids == ids
    with torch.no_grad():
        expected = model(**tokenizer(TEXT, return_tensors="pt")).logits[0].softmax(0).tolist()
    scores = api.predict(init=tmp_path / "tuned/model", text=TEXT, format="json")["scores"]
    assert list(scores.values()) == pytest.approx(expected, abs=1e-5)
