"""The memory of large results. glibc maps each anew, and its first touch can take longer than the kernel."""

import weakref

import numpy as np
import torch
from torch import Tensor

from tensorlift.backends.cpu import system

_MAPPED_BYTES = 32 << 20

# By size. No lock guards them, since the garbage collector may add one on any thread at any time.
_idle: dict[int, list[np.ndarray]] = {}


def prepare_memory(*fresh: Tensor | None) -> None:
    for x in fresh:
        if x is not None and x.is_cpu and x.nbytes >= _MAPPED_BYTES:
            system.ask_for_huge_pages(x.data_ptr(), x.nbytes)


def recycle_memory(fresh: Tensor) -> None:
    """For weights' gradients, which every step frees and then needs again at the same sizes."""
    if fresh.nbytes >= _MAPPED_BYTES:
        block = _take(fresh.nbytes)
        weakref.finalize(lent := block[:], _release, block).atexit = False
        fresh.set_(torch.from_numpy(lent).untyped_storage(), 0, fresh.shape, fresh.stride())


def _take(size: int) -> np.ndarray:
    """A new block displaces as many idle bytes, so the total stays within what was once in use together."""
    if (block := _pop(size)) is not None:
        return block
    displaced = 0
    for other in list(_idle):
        while displaced < size and _pop(other) is not None:
            displaced += other
    return system.zeroed_memory(size)


def _pop(size: int) -> np.ndarray | None:
    try:
        return _idle.get(size, []).pop()
    except IndexError:
        return None


def _release(block: np.ndarray) -> None:
    system.allow_reclaim(block.ctypes.data, len(block))
    _idle.setdefault(len(block), []).append(block)
