"""These tests run on a GPU if there is one, and otherwise through Triton's interpreter."""

import pytest


@pytest.fixture(autouse=True)
def poisoned_state(monkeypatch):
    pytest.importorskip("triton")
    from tensorlift.backends.gpu.memory import DeviceMemory

    block = DeviceMemory.block
    monkeypatch.setattr(DeviceMemory, "block", lambda memory, size: block(memory, size).fill_(0xFF))


@pytest.fixture
def target():
    return "cuda"
