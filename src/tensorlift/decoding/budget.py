"""How much memory the states of running replies and of the prefix cache may take together."""

import sys
from bisect import bisect_right
from collections.abc import Iterable
from functools import partial

from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.memory import HostMemory
from tensorlift.backends.image import Image
from tensorlift.decoding.prefixes import Prefixes
from tensorlift.errors import TensorliftError
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.loaded import LoadedImage
from tensorlift.runtime.state import peak_bytes

# The rest is for logits, and for what an allocator holds beyond what it was asked for.
_SHARE_OF_FREE = 0.8
# For bodies, tokenising and the server's threads.
_HOST_RESERVE_BYTES = 256 << 20


class Budget:
    def __init__(self, image: Image, limit: int, prefix_bytes: int) -> None:
        self.prefixes = Prefixes(prefix_bytes)
        self._limit = self.bytes = limit
        self._needs = partial(peak_bytes, image)
        # For one reply, alone.
        self.most_tokens = bisect_right(range(1, image.context + 1), limit, key=self._needs)
        if not self.most_tokens:
            needed = f"one reply needs {self._needs(1) / 2**20:.1f} MiB"
            raise TensorliftError(f"the memory budget (--memory-mb) is {limit >> 20} MiB, and {needed}")

    def __str__(self) -> str:
        return f"The memory budget of {self._limit >> 20} MiB (--memory-mb) holds {self.most_tokens} tokens"

    def room(self, lengths: Iterable[int]) -> int:
        """The bytes left beside states of these lengths, or a negative number."""
        return self.bytes - sum(map(self._needs, lengths))

    def lower(self, held: int) -> None:
        """The system gave no more than this."""
        self.bytes = min(self.bytes, held)

    def recover(self) -> None:
        """A step back towards the limit, since a shortage may have been another process's doing."""
        self.bytes = min(self._limit, self.bytes + self.bytes // 8 + self._needs(1))


def default_bytes(engine: Engine, *others: LoadedImage | None) -> int:
    """Most of what is free where the engine keeps its states, beside a draft model or a server's other models."""
    if not isinstance(engine.memory, HostMemory):
        from tensorlift.backends.gpu.device import free_bytes

        return int(_SHARE_OF_FREE * free_bytes(engine.memory.block(1).device))
    free = system.available_memory()
    # Mapped weights and the untouched arena both count as free. Weights that do not fit are read again for each pass.
    engines = {x for x in (engine, engine.head, *others) if x}
    left = free - sum(x.weight_bytes + x.image.arena_bytes for x in engines) - _HOST_RESERVE_BYTES
    return int(_SHARE_OF_FREE * max(left, free // 4))


def is_out_of_memory(error: BaseException) -> bool:
    """A failed mmap raises OSError. On a GPU, PyTorch has an error of its own, which the engine may have wrapped."""
    on_device = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    return isinstance(error, (MemoryError, OSError, on_device)) or isinstance(error.__cause__, on_device)
