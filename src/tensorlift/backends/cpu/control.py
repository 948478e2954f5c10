"""Control flow and local memory. A Python `for` or `with` over these reads as the loop or branch that it emits."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

from llvmlite import ir

from tensorlift.backends.cpu.values import (
    CACHE_LINE,
    ELEMENTS,
    I32,
    I64,
    PTR,
    Bool,
    Function,
    Index,
    Instructions,
    Int,
    Lanes,
    Pointer,
    Variable,
)


class Setup(Hashable, Protocol):
    """A state of the CPU that some instructions need, for the length of a kernel."""

    def enter(self, k: Builder) -> None: ...

    def leave(self, k: Builder) -> None: ...


class Builder(Function, ABC):
    """All that a target's own code needs of a kernel."""

    def __init__(self, function: ir.Function, target: Instructions) -> None:
        super().__init__(function, target)
        self.setups: set[Setup] = set()

    def when(self, condition: Bool) -> AbstractContextManager[object]:
        return self.ir.if_then(condition.raw)

    def fence(self) -> None:
        self.ir.fence("seq_cst")

    def loop_while(self, condition: Callable[[], Bool]) -> Iterator[None]:
        """Like every loop here, a generator that yields once: the body of its `for` is emitted, not run."""
        test, body, done = (self.ir.append_basic_block(name) for name in ("test", "loop", "done"))
        self.ir.branch(test)
        self.ir.position_at_end(test)
        self.ir.cbranch(condition().raw, body, done)
        self.ir.position_at_end(body)
        yield
        self.ir.branch(test)
        self.ir.position_at_end(done)

    def range(self, start: Index, stop: Index | None = None, step: Index = 1) -> Iterator[Int]:
        start, stop = (0, start) if stop is None else (start, stop)
        counter = Variable(self.index(start))
        for _ in self.loop_while(lambda: counter.value < stop):
            yield counter.value
            counter.value += step

    def vectors(self, count: Index) -> Iterator[Lanes]:
        """Covers range(count): a loop over whole vectors, then a masked one for the rest."""
        whole = count // self.lanes * self.lanes
        if isinstance(whole, Int) or whole:
            yield from map(Lanes, self.range(0, whole, self.lanes))
        if isinstance(count, Int):
            with self.when(count > whole):
                yield self.first_lanes(whole, count - whole)
        elif count > whole:
            yield self.first_lanes(whole, count - whole)

    def unrolled_vectors(self, start: int, stop: int) -> list[Lanes]:
        """Covers the range without a loop."""
        starts = range(start, stop, self.lanes)
        return [Lanes(x) if x + self.lanes <= stop else self.first_lanes(x, stop - x) for x in starts]

    def first_lanes(self, start: Index, count: Index) -> Lanes:
        return Lanes(start, self.lane_numbers() < self.index(count).resized(I32))

    @abstractmethod
    def scratch(self, dtype: str, count: int) -> Pointer:
        """Memory of this thread's own, with no defined contents."""

    def stack(self, dtype: str, count: int) -> Pointer:
        """A little memory of this function's own, which stays out of the registers. Subroutines have no scratch."""
        with self.ir.goto_entry_block():
            slot = self.ir.alloca(ELEMENTS[dtype], count)
            slot.align = CACHE_LINE
        return Pointer(self, self.ir.inttoptr(self.ir.ptrtoint(slot, I64), PTR), dtype).opaque()
