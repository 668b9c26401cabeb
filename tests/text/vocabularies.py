"""What the tests of vocabularies share."""

import json
from pathlib import Path

from transformers import AutoTokenizer

from bertscale import api
from tests.text.corpora import jsonl, write

CASES = Path(__file__).parent / "cases"
THAI = CASES / "thai-long-runs/corpus.jsonl"
TURKISH = CASES / "turkish-lowercase/corpus.jsonl"
PERSIAN = CASES / "persian-zwnj/corpus.jsonl"
COMPOSED = CASES / "nfd-not-normalised/nfc.jsonl"
DECOMPOSED = CASES / "nfd-not-normalised/nfd.jsonl"


def texts_of(*paths):
    return [json.loads(line)["text"] for path in paths for line in path.read_bytes().splitlines()]


def train(folder, texts, *settings):
    """Train a vocabulary into `folder`/tokenizer, and return it as `transformers` loads it."""
    folder.mkdir(exist_ok=True)
    api.vocab(*settings, input=write(folder / "corpus.jsonl", jsonl(texts)), output=folder / "tokenizer")
    return AutoTokenizer.from_pretrained(folder / "tokenizer")


def ids_of(stock, text):
    return stock(text, add_special_tokens=False).input_ids


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
