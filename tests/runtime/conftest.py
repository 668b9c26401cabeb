import pytest

from tests import tiny
from tests.ranks import Command


@pytest.fixture(scope="package")
def shards(tmp_path_factory):
    return tiny.make_shards(tmp_path_factory.mktemp("shards"))


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start_job(shards, run, tmp_path):
    def start(*settings, size=2, **options):
        words = [*tiny.SETTINGS, f"data={shards}", f"output={run}", *settings]
        return Command(size, tmp_path / "log", "train", *words, **options)

    return start
