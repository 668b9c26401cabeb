"""Only the ranks that these fixtures start see a GPU. They are spawned, since CUDA does not survive a fork."""

import multiprocessing
import os

import pytest
import torch

from tests import tiny
from tests.ranks import Ranks

SPAWN = multiprocessing.get_context("spawn")


def start(size, **environment):
    return Ranks(size, SPAWN, CUDA_VISIBLE_DEVICES=os.environ["BERTSCALE_TEST_GPUS"], **environment)


def count_gpus():
    return torch.cuda.device_count()


def join_by_gloo():
    torch.distributed.init_process_group("gloo")


@pytest.fixture(scope="session")
def gpu():
    """One rank on a GPU."""
    if torch.version.cuda is None:
        pytest.skip("torch was built without CUDA")
    rank = start(1)
    try:
        if rank.each(count_gpus) == [0]:
            pytest.skip("no CUDA device")
        yield rank
    finally:
        rank.close()


@pytest.fixture(scope="session")
def two_gpus(gpu):
    """Two ranks under NCCL. With one GPU they share it, through gloo, since NCCL refuses that."""
    is_shared = gpu.each(count_gpus) == [1]
    ranks = start(2, LOCAL_RANK="0") if is_shared else start(2)
    if is_shared:
        ranks.each(join_by_gloo)
    yield ranks
    ranks.close()


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    return tiny.make_shards(tmp_path_factory.mktemp("shards"))
