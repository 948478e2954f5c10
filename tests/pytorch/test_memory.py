import pytest
import torch

from tensorlift.pytorch.ops import memory
from tensorlift.pytorch.ops.grouped import grouped_outer


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(memory, "_MAPPED_BYTES", 4096)
    monkeypatch.setattr(memory, "_idle", {})


def gradient(value, size=64):
    rows = torch.full((1, size), float(value))
    return grouped_outer(rows, torch.ones(1, size), [0], torch.tensor([0, 1]), torch.float32)


def test_a_gradients_memory_is_reused_only_after_its_last_view_has_gone():
    first = gradient(1)
    address, view = first.data_ptr(), first[0, 3:].detach()
    del first
    second = gradient(2)
    assert view.eq(1).all() and second.eq(2).all()
    del view
    third = gradient(3)
    assert third.data_ptr() == address and third.eq(3).all() and second.eq(2).all()


def test_idle_blocks_give_way_to_another_size():
    held = [gradient(1) for _ in range(6)]
    del held
    larger = gradient(1, 128)
    assert sum(size * len(blocks) for size, blocks in memory._idle.items()) == 6 * 64 * 64 * 4 - larger.nbytes
