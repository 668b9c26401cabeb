from tests.train.conftest import shards, start  # noqa: F401
