import pytest
import torch

import tensorlift
from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.ops import openmp
from tensorlift.pytorch.ops import launch


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    """Fresh tensors and the kernels' scratch memory hold NaN, so that whatever is read before it is written shows."""
    call, memory = openmp.LoadedKernel.__call__, system.zeroed_memory

    def poisoned_call(kernel, *arguments):
        openmp._scratch.memory[:] = 0xFF
        call(kernel, *arguments)

    def poisoned(size):
        fresh = memory(size)
        fresh[:] = 0xFF
        return fresh

    monkeypatch.setattr(openmp.LoadedKernel, "__call__", poisoned_call)
    monkeypatch.setattr(system, "zeroed_memory", poisoned)
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True)
    yield
    torch._C._set_deterministic_algorithms(False)


@pytest.fixture
def on_target(target, monkeypatch):
    monkeypatch.setattr(launch, "_target", lambda setting: target)


@pytest.fixture
def threads():
    """Sets PyTorch's thread count for one test."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def fresh_dynamo():
    torch._dynamo.reset()
    tensorlift.report(clear=True)


@pytest.fixture
def one_thread(threads):
    """For tests of many small ops, whose idle threads would spin against another test process."""
    threads(1)
