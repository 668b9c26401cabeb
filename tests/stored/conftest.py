import shutil

import pytest

from tests.stored.calls import Program
from tests.stored.release_1.cases import STORED


@pytest.fixture
def folder(tmp_path):
    """A copy of all that release 1 stored."""
    return shutil.copytree(STORED, tmp_path.resolve() / "work")


@pytest.fixture
def program(ranks, folder):
    return Program(ranks(1), folder)
