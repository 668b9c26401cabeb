import os
from pathlib import Path

import pytest

from tests.ranks import Ranks

# Nothing under test may reach a hosted service.
os.environ |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "AWS_EC2_METADATA_DISABLED": "true"}
os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}

# Only the ranks of tests/gpu see a GPU: the other tests start more ranks than a machine may have devices.
os.environ.setdefault("BERTSCALE_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "0,1"))
os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.fixture(scope="session")
def real_data():
    """The folder of public corpora and tasks, which is not part of the project."""
    folder = Path(os.environ.get("BERTSCALE_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip(f"no real corpora at {folder}: set BERTSCALE_TEST_DATA")
    return folder.resolve()


@pytest.fixture(scope="session")
def ranks():
    """`ranks(2).each(function, ...)` calls a function on two ranks of one process group."""
    started = {}

    def get(size):
        if size not in started or not started[size].in_step:
            started[size] = Ranks(size)
        return started[size]

    yield get
    for group in started.values():
        group.close()
