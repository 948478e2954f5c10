"""What a sequence remembers of its tokens, in the form that kernels read."""

import copy
from array import array

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.cpu.memory import HOST, MOST_SLAB_PAGES
from tensorlift.backends.image import FREE_REWIND, MAX_HIDDEN_ROWS, PAGE_TOKENS, Image, Pool
from tensorlift.backends.protocol import DeviceArray, Memory
from tensorlift.backends.segment import Segment
from tensorlift.errors import TensorliftError
from tensorlift.plan import HIDDEN_STATES


def peak_bytes(image: Image, tokens: int) -> int:
    """The most that a state without slabs holds on its way to so many tokens, while it copies what a fork shares."""
    total = 2 * image.recurrent_bytes
    if head := image.head:
        total += peak_bytes(head, min(tokens, head.context))
        total += 4 * image.entries[HIDDEN_STATES].width * min(tokens, MAX_HIDDEN_ROWS)
    for pool in image.pools:
        # A window need not start at a page's first token.
        held = tokens if pool.reach is None else min(tokens, pool.reach + FREE_REWIND + image.max_rows + PAGE_TOKENS)
        total += (ceil_div(held, PAGE_TOKENS) + 1) * pool.page_bytes
    return total


class State:
    """Pages of keys and values, and the recurrent matrices and rings. Forks share memory until one of them writes."""

    def __init__(self, image: Image, memory: Memory = HOST, in_slabs: bool = True, weights_version: int = 0) -> None:
        """Slabs of pages are quicker to fill. Without them, a state keeps no memory alive but its `blocks`."""
        self.image, self.memory, self.weights_version = image, memory, weights_version
        self.length = 0
        # Whether a long rewind may need an earlier copy of this state.
        self.forgets = bool(image.recurrent_bytes) or any(pool.reach is not None for pool in image.pools)
        self._pools = [_Pages(pool, memory, in_slabs) for pool in image.pools]
        self.page_tables: list[array[int]] = []  # each pool's, for the pass that has begun
        self._tables = array("q")
        self._recurrent: DeviceArray = None  # all zeros, until the first pass
        self._owns_recurrent = False
        # The tokens that the recurrent matrices hold, or None if a pass may have left them half way.
        self._state_pos: int | None = 0
        self._next_state_pos = 0

    @property
    def is_lost(self) -> bool:
        return self._state_pos is None and bool(self.image.recurrent_bytes)

    @property
    def bytes(self) -> int:
        return self.image.recurrent_bytes + sum(len(pages.memory) * pages.pool.page_bytes for pages in self._pools)

    def blocks(self) -> list[DeviceArray]:
        """The bytes that hold it, some of which its forks share."""
        recurrent = [] if self._recurrent is None else [self._recurrent]
        return recurrent + [page for pages in self._pools for page in pages.memory.values()]

    def emptied(self) -> "State":
        """A state without tokens, for the same weights."""
        return State(self.image, self.memory, weights_version=self.weights_version)

    def fork(self) -> "State":
        self._owns_recurrent = False
        twin = copy.copy(self)
        twin._pools = [pages.fork() for pages in self._pools]
        return twin

    def make_room(self, tokens: int) -> None:
        """Takes the memory that a pass of so many tokens writes. If that fails, the state is still whole."""
        self.page_tables = [pages.prepare(self.length, self.length + tokens) for pages in self._pools]
        if not self._owns_recurrent:
            self._own_recurrent()

    def begin_pass(self, tokens: int, rewindable: int | None = None) -> Segment:
        """Makes room for more tokens, and returns their segment.

        The last `rewindable` tokens stay out of the matrices. They are computed twice, so plain decoding has none.
        """
        state_pos, end = self._checked_state_pos(), self.length + tokens
        if rewindable is None:
            rewindable = 0 if tokens == 1 else tokens
        self.make_room(tokens)
        self._state_pos, self._next_state_pos = None, max(state_pos, end - min(rewindable, FREE_REWIND))
        return self._segment(tokens, state_pos, self._next_state_pos, previews=False)

    def end_pass(self, tokens: int) -> None:
        self.length, self._state_pos = self.length + tokens, self._next_state_pos

    def begin_preview(self, tokens: int) -> Segment:
        """The same for a block that leaves no trace, and so has no end."""
        state_pos = self._checked_state_pos()
        self.page_tables = [pages.lend(self.length, self.length + tokens) for pages in self._pools]
        if self._recurrent is None:
            self._own_recurrent()
        return self._segment(tokens, state_pos, state_pos, previews=True)

    @property
    def draft_room(self) -> int:
        """How many tokens draft passes may add. A ring must keep those that the recurrent matrices lack."""
        if not self.image.recurrent_bytes:
            return FREE_REWIND
        return 0 if self._state_pos is None else FREE_REWIND - (self.length - self._state_pos)

    def begin_draft(self, drafted: int, tokens: int) -> Segment:
        """For tokens after so many earlier drafts. All lie past the length, where the next commit overwrites them."""
        state_pos = self._checked_state_pos()
        self.make_room(drafted + tokens)
        return self._segment(tokens, state_pos, state_pos, previews=False)._replace(position=self.length + drafted)

    def _checked_state_pos(self) -> int:
        if self.is_lost:
            raise TensorliftError("this state was lost in a pass that did not finish")
        return self._state_pos or 0

    def _own_recurrent(self) -> None:
        if self.image.recurrent_bytes:
            own = self.memory.block(self.image.recurrent_bytes)
            own[:] = 0 if self._recurrent is None else self._recurrent
            self._recurrent, self._owns_recurrent = own, True

    def _segment(self, tokens: int, state_pos_in: int, state_pos_out: int, previews: bool) -> Segment:
        self._tables = array("q", [table.buffer_info()[0] for table in self.page_tables])
        recurrent = self.memory.address(self._recurrent) if self.image.recurrent_bytes else 0
        pools, _ = self._tables.buffer_info()
        return Segment(0, tokens, self.length, state_pos_in, state_pos_out, recurrent, pools, previews)

    def can_rewind(self, length: int) -> bool:
        if self.image.recurrent_bytes and (self._state_pos is None or length < self._state_pos):
            return False
        return length <= self.length and all(pages.holds_past_of(length) for pages in self._pools)

    def rewind(self, length: int) -> None:
        self.length = length
        for pages in self._pools:
            pages.keep_before(length)


class _Pages:
    def __init__(self, pool: Pool, source: Memory, in_slabs: bool) -> None:
        self.pool, self._source, self._in_slabs = pool, source, in_slabs
        self.memory: dict[int, DeviceArray] = {}
        self._owned: set[int] = set()
        self._spare: list[DeviceArray] = []
        self._table, self._lent = array("q"), array("q")

    def fork(self) -> "_Pages":
        self._owned.clear()
        twin = _Pages(self.pool, self._source, self._in_slabs)
        twin.memory, twin._table = dict(self.memory), self._table[:]
        return twin

    def prepare(self, start: int, end: int) -> "array[int]":
        for page in range(start // PAGE_TOKENS, ceil_div(end, PAGE_TOKENS)):
            if page not in self._owned:
                self._own(page)
                self._drop([old for old in self.memory if old < self._first_seen(start - FREE_REWIND)])
        return self._table

    def lend(self, start: int, end: int) -> "array[int]":
        """A table in which spare pages stand in for those that these positions would write."""
        pages = range(start // PAGE_TOKENS, ceil_div(end, PAGE_TOKENS))
        while len(self._spare) < len(pages):
            self._spare += self._new_pages()
        self._lent = self._table[: pages.start]
        for page, spare in zip(pages, self._spare, strict=False):
            if page in self.memory:
                spare[:] = self.memory[page]
            self._lent.append(self._source.address(spare))
        return self._lent

    def holds_past_of(self, position: int) -> bool:
        return all(page in self.memory for page in range(self._first_seen(position), ceil_div(position, PAGE_TOKENS)))

    def keep_before(self, position: int) -> None:
        self._drop([page for page in self.memory if page * PAGE_TOKENS >= position])

    def _first_seen(self, position: int) -> int:
        """The first page that the token at this position can attend to."""
        return 0 if self.pool.reach is None else max(0, position - self.pool.reach + 1) // PAGE_TOKENS

    def _new_pages(self) -> list[DeviceArray]:
        size = self.pool.page_bytes
        return self._source.pages(size) if self._in_slabs else [self._source.block(size)]

    def _own(self, page: int) -> None:
        if not self._spare:
            self._spare = self._new_pages()[::-1]
        own = self._spare.pop()
        if page in self.memory:
            own[:] = self.memory[page]
        self._table.extend([0] * (page + 1 - len(self._table)))
        self.memory[page], self._table[page] = own, self._source.address(own)
        self._owned.add(page)

    def _drop(self, pages: list[int]) -> None:
        for page in pages:
            # Disowned first: after an interrupt, a page that is owned but gone would be written to.
            was_owned = page in self._owned
            self._owned.discard(page)
            dropped = self.memory.pop(page)
            if was_owned and len(self._spare) < MOST_SLAB_PAGES:
                self._spare.append(dropped)
