import socket
from functools import cache

import pytest
import torch

from tests.training.support import save_checkpoint, save_sums


@pytest.fixture(autouse=True)
def same_threads_afterwards():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return cache(lambda kind, **options: save_checkpoint(tmp_path_factory.mktemp(kind), kind, **options))


@pytest.fixture(scope="session")
def moe(checkpoint):
    return checkpoint("qwen3_moe", num_experts=8)


@pytest.fixture(scope="session")
def sums(tmp_path_factory):
    return save_sums(tmp_path_factory.mktemp("data") / "sums.jsonl")


@pytest.fixture
def port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]
