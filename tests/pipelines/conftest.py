import pytest

from bertscale import api
from tests.monitor.conftest import said  # noqa: F401
from tests.pipelines.jobs import SETTINGS, TEXTS, shard_bytes
from tests.text.corpora import TOKENIZER, jsonl, write


@pytest.fixture(scope="session")
def words(tmp_path_factory):
    """The settings of a small job of several buckets, as typed, without input= and output=."""
    folder = tmp_path_factory.mktemp("tokenizer")
    TOKENIZER.save(folder)
    return [f"tokenizer={folder}", *SETTINGS]


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", jsonl(TEXTS))


@pytest.fixture(scope="session")
def reference(tmp_path_factory, words, corpus):
    """The folder of that job, run in one process."""
    folder = tmp_path_factory.mktemp("reference")
    api.shard(*words, input=corpus, output=folder, workers=1)
    return folder


@pytest.fixture(scope="session")
def expected(reference):
    return shard_bytes(reference)
