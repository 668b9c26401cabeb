import shutil

import pytest

from tests.release_1.calls import Program
from tests.release_1.cases import STORED


@pytest.fixture
def folder(tmp_path):
    """A copy of all that release 1 stored."""
    return shutil.copytree(STORED, tmp_path.resolve() / "work")


@pytest.fixture
def program(ranks, folder):
    return Program(ranks(1), folder)
