"""Only the ranks that these fixtures start see a GPU. They are spawned, since CUDA does not survive a fork."""

import logging
import multiprocessing
import os
from unittest import mock

import pytest
import torch

from tests import tiny
from tests.ranks import Ranks

SPAWN = multiprocessing.get_context("spawn")


class GpuRanks(Ranks):
    """After an error they are closed, since CUDA may be unusable in them."""

    def __init__(self, size, **environment):
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0"):  # a rank may import Triton before it is set up
            super().__init__(size, SPAWN, CUDA_VISIBLE_DEVICES=os.environ["BERTSCALE_TEST_GPUS"], **environment)
        self.each(log_everything)

    def each(self, function, *arguments, **keywords):
        try:
            return super().each(function, *arguments, **keywords)
        except BaseException:
            self.close()
            raise


def log_everything():
    logging.getLogger("bertscale").addHandler(logging.StreamHandler())
    logging.getLogger("bertscale").setLevel(logging.DEBUG)


def count_gpus():
    return torch.cuda.device_count()


def join_by_gloo():
    torch.distributed.init_process_group("gloo")


@pytest.fixture(scope="session")
def started():
    by_size = {}
    yield by_size
    for ranks in by_size.values():
        ranks.close()


@pytest.fixture
def gpu(started):
    """One rank on a GPU."""
    if torch.version.cuda is None:
        pytest.skip("torch was built without CUDA")
    if 1 not in started or not started[1].in_step:
        started[1] = GpuRanks(1)
    if started[1].each(count_gpus) == [0]:
        pytest.skip("no CUDA device")
    return started[1]


@pytest.fixture
def two_gpus(gpu, started):
    """Two ranks under NCCL. With one GPU they share it, through gloo, since NCCL refuses that."""
    if 2 not in started or not started[2].in_step:
        if gpu.each(count_gpus) == [1]:
            started[2] = GpuRanks(2, LOCAL_RANK="0")
            started[2].each(join_by_gloo)
        else:
            started[2] = GpuRanks(2)
    return started[2]


@pytest.fixture(scope="session")
def shards(tmp_path_factory):
    return tiny.make_shards(tmp_path_factory.mktemp("shards"))
