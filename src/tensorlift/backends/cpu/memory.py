"""Memory for sequences' state. Touching new memory costs a twentieth of a prefill, so what was freed is used again."""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.cpu import system

# Large enough for huge pages, whose first touch is ten times cheaper per byte.
SLAB_BYTES = 16 << 20
MOST_SLAB_PAGES = 16
MOST_IDLE_BLOCKS = 4
LARGEST_IDLE_BYTES = 64 << 20

# The collector appends to this at any moment, so it is only ever used through single operations.
_idle: deque[np.ndarray] = deque(maxlen=MOST_IDLE_BLOCKS)


class HostMemory:
    def block(self, size: int) -> np.ndarray:
        memory = _take_idle(size)
        if memory is None:
            memory = system.zeroed_memory(size)
        lent = np.frombuffer(memory.data, np.uint8)
        if size <= LARGEST_IDLE_BYTES:
            weakref.finalize(lent, _idle.append, memory)
        return lent

    def pages(self, page_bytes: int) -> list[np.ndarray]:
        """Some pages of one block, which lives as long as any of them."""
        count = min(MOST_SLAB_PAGES, ceil_div(SLAB_BYTES, page_bytes))
        return np.split(self.block(count * page_bytes), count)

    def address(self, block: np.ndarray) -> int:
        return block.ctypes.data


HOST = HostMemory()


def _take_idle(size: int) -> np.ndarray | None:
    with suppress(IndexError):
        for _ in range(len(_idle)):
            memory = _idle.pop()
            if len(memory) == size:
                return memory
            _idle.appendleft(memory)
    return None
