"""What a sequence remembers of its tokens, in the form that kernels read."""

import copy

import numpy as np

from tensorlift.backends.cpu.image import PAGE_TOKENS, Image, Pool

# However a sequence came to its length, this many tokens can be dropped again without recomputing any.
FREE_REWIND = 32


class State:
    """Forks share pages until one of them writes."""

    def __init__(self, image: Image) -> None:
        self.image = image
        self.length = 0
        self._pools = [_Pages(pool) for pool in image.pools]
        self._addresses = np.zeros(len(self._pools), np.int64)

    @property
    def forgets(self) -> bool:
        """Whether a long rewind may need an earlier copy of this state."""
        return any(pages.pool.reach is not None for pages in self._pools)

    @property
    def bytes(self) -> int:
        return sum(len(pages.memory) * pages.pool.page_bytes for pages in self._pools)

    def fork(self) -> "State":
        twin = copy.copy(self)
        twin._pools = [pages.fork() for pages in self._pools]
        twin._addresses = self._addresses.copy()
        return twin

    def prepare(self, tokens: int) -> int:
        """Makes room for more tokens, and returns the address that kernels find the state at."""
        for number, pages in enumerate(self._pools):
            self._addresses[number] = pages.prepare(self.length, self.length + tokens)
        return self._addresses.ctypes.data

    def can_rewind(self, length: int) -> bool:
        return length <= self.length and all(pages.holds_past_of(length) for pages in self._pools)

    def rewind(self, length: int) -> None:
        self.length = length
        for pages in self._pools:
            pages.keep_before(length)


class _Pages:
    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.memory: dict[int, np.ndarray] = {}
        self._owned: set[int] = set()
        self._table = np.zeros(0, np.int64)

    def fork(self) -> "_Pages":
        self._owned.clear()
        twin = _Pages(self.pool)
        twin.memory, twin._table = dict(self.memory), self._table.copy()
        return twin

    def prepare(self, start: int, end: int) -> int:
        for page in range(start // PAGE_TOKENS, -(-end // PAGE_TOKENS)):
            if page not in self._owned:
                self._own(page)
                self._drop([old for old in self.memory if old < self._first_seen(start - FREE_REWIND)])
        return self._table.ctypes.data

    def holds_past_of(self, position: int) -> bool:
        return all(page in self.memory for page in range(self._first_seen(position), -(-position // PAGE_TOKENS)))

    def keep_before(self, position: int) -> None:
        self._drop([page for page in self.memory if page * PAGE_TOKENS >= position])

    def _first_seen(self, position: int) -> int:
        """The first page that the token at this position can attend to."""
        return 0 if self.pool.reach is None else max(0, position - self.pool.reach + 1) // PAGE_TOKENS

    def _own(self, page: int) -> None:
        padded = np.zeros(self.pool.page_bytes + 63, np.uint8)
        memory = padded[-padded.ctypes.data % 64 :][: self.pool.page_bytes]
        if page in self.memory:
            memory[:] = self.memory[page]
        if page >= len(self._table):
            self._table = np.concatenate([self._table, np.zeros(page + 1, np.int64)])
        self.memory[page], self._table[page] = memory, memory.ctypes.data
        self._owned.add(page)

    def _drop(self, pages: list[int]) -> None:
        self._owned.difference_update(pages)
        for page in pages:
            del self.memory[page]
