"""Matrix units: how a CPU multiplies a tile. Every product in inference, previews and training goes through one.

    sums [height, width] += left [height, steps] · right [steps, width]

Both factors are matrices of 32-bit words. A step is the depth that one word holds: a float32, two bfloat16 or four
bytes. Right's bytes are unsigned codes, and left's are signed. Each sum takes its steps in order and on its own, so
its bits do not depend on the tile's shape.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, Protocol

from tensorlift.backends.cpu.control import Builder
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.values import I16, I32, SIZES, Index, Int, Lanes, Pointer, Variable

# (total, a vector of right's words, one of left's in every lane) -> total + their products
Dot = Callable[[Any, Any, Any], Any]


@dataclass(frozen=True)
class MatrixUnit:
    dtype: str  # of the factors' elements: "float32", "bfloat16" or "byte"
    height: int  # of the fastest tile
    width: int
    accumulator: Callable[[Builder, MatrixUnit, int, int], Sums]
    operations_per_cycle: int  # roughly
    # One instruction takes this many steps and rows. Zeros must pad the steps, and the rows need only be readable.
    steps: int = 1
    rows: int = 1
    # For integers: whether two neighbouring products are added in 16 bits, and for how many steps the sums stay so.
    adds_pairs: bool = False
    short_steps: int | None = None
    # For vectors that outlast the sums, beside a tile of any height.
    spare_registers: int = 4
    # A piece of a panel of at most this size meets all the rows of a block of at most that size.
    piece_bytes: int = 16 << 10
    block_bytes: int = 256 << 10
    # Whether a tile asks for the next one's rows. The CPU does not follow so many short runs by itself.
    prefetches_rows: bool = False

    @property
    def depth_per_step(self) -> int:
        return 4 // SIZES[self.dtype]

    @property
    def has_tile_registers(self) -> bool:
        """Such a unit loads its factors itself: as they lie in memory, with contiguous rows."""
        return self.rows > 1

    @property
    def tallest_partial(self) -> int:
        """Of the tiles for the rows that are left over. Each height is more code to compile."""
        return self.height if self.has_tile_registers else min(self.height, 6)

    @property
    def heights(self) -> list[int]:
        """Of all its tiles, the fastest first."""
        return sorted({self.height, *range(self.tallest_partial, 0, -self.rows)}, reverse=True)

    def sums(self, k: Builder, height: int | None = None, width: int | None = None) -> Sums:
        """A tile of zeros."""
        return self.accumulator(k, self, height or self.height, width or self.width)


class Left(Protocol):
    """A left factor. Tile registers need it to be a `Matrix`."""

    def at(self, row: Index, column: Index) -> Pointer: ...


class Streamed(Matrix):
    """A left factor that is far larger than the first-level cache, and should not push the right one out of it."""


class Decoded(NamedTuple):
    """A right factor that is unpacked in registers. `load(step)` gives the vectors of so many steps from there on."""

    steps: int
    load: Callable[[Index], Iterable[list[Any]]]


class Sums(ABC):
    """A tile's accumulators."""

    def __init__(self, k: Builder, unit: MatrixUnit, height: int, width: int) -> None:
        self.k, self.unit, self.height, self.width = k, unit, height, width

    def adding(
        self, left: Left, right: Matrix | Decoded, stop: Index, start: Index = 0, unroll: int = 1
    ) -> Iterator[tuple[Int, int]]:
        """The microkernel. After each turn of its loop, it yields that turn's first step and its number of steps."""
        steps = max(unroll, self.unit.steps, right.steps if isinstance(right, Decoded) else 1)
        for step in self.k.range(start, stop, steps):
            self._multiply(left, right, step, steps)
            yield step, steps

    def add(self, left: Left, right: Matrix | Decoded, stop: Index, start: Index = 0, unroll: int = 1) -> None:
        for _ in self.adding(left, right, stop, start, unroll):
            pass

    @abstractmethod
    def _multiply(self, left: Left, right: Matrix | Decoded, step: Int, steps: int) -> None: ...

    @abstractmethod
    def load(self, source: Matrix) -> None: ...

    @abstractmethod
    def results(self) -> Iterator[tuple[Index, Lanes, Any]]:
        """Each vector of sums, after its row and its columns."""

    def store(self, target: Matrix) -> None:
        for row, lanes, total in self.results():
            target.row(row)[lanes] = total

    def exercise(self, memory: Pointer, steps: int) -> None:
        """Multiplies at the unit's greatest rate, to measure that."""
        self.load(Matrix(memory, self.width))
        self.add(Matrix(memory, 0, 0), Matrix(memory, 0), steps)


class VectorSums(Sums):
    """In vector registers, whose lanes run along a row."""

    def __init__(self, dot: Dot, k: Builder, unit: MatrixUnit, height: int, width: int) -> None:
        super().__init__(k, unit, height, width)
        self._dot, self._columns = dot, k.whole_vectors(width)
        self._totals = [[Variable(self._zero()) for _ in self._columns] for _ in range(height)]

    def _zero(self) -> Any:
        return self.k.vector(0.0)

    def _vectors(self, right: Matrix | Decoded, step: Int, steps: int) -> Iterator[list[Any]]:
        if isinstance(right, Decoded):
            for offset in range(0, steps, right.steps):
                yield from right.load(step + offset)
        else:
            for offset in range(steps):
                yield [right.starting_at(step).row(offset)[lanes] for lanes in self._columns]

    def _multiply(self, left: Left, right: Matrix | Decoded, step: Int, steps: int) -> None:
        for offset, vectors in enumerate(self._vectors(right, step, steps)):
            for row, totals in enumerate(self._totals):
                word = left.at(row, step + offset)[0].splat()
                for total, vector in zip(totals, vectors, strict=True):
                    total.value = self._dot(total.value, vector, word)

    def load(self, source: Matrix) -> None:
        for row, totals in enumerate(self._totals):
            for lanes, total in zip(self._columns, totals, strict=True):
                total.value = source.row(row)[lanes]

    def results(self) -> Iterator[tuple[Index, Lanes, Any]]:
        for row, totals in enumerate(self._totals):
            for lanes, total in zip(self._columns, totals, strict=True):
                yield row, lanes, total.value


class IntegerSums(VectorSums):
    """Exact sums of bytes' products. Every form of them gives the same results."""

    def _zero(self) -> Int:
        return self.k.lane_numbers() * 0

    def start_from(self, words: list[Int]) -> None:
        """One for each row, which makes up for the codes' zero."""
        for word, totals in zip(words, self._totals, strict=True):
            for total in totals:
                total.value = word.splat()

    def multiplied_results(self, multipliers: list[Int]) -> Iterator[tuple[Index, Lanes, Int]]:
        """Times a small integer for each column."""
        for row, lanes, total in self.results():
            yield row, lanes, total * multipliers[lanes.start // self.k.lanes]

    def exercise(self, memory: Pointer, steps: int) -> None:
        """A factor seems to change at each use, or LLVM would multiply only once."""
        words = memory.cast("int32")
        self.load(Matrix(words, self.width))
        codes, x = words[Lanes(0)], Variable(words[Lanes(1)])
        totals, run = list(chain.from_iterable(self._totals)), self.unit.short_steps or 1
        for _ in self.k.range(steps // run):
            for total in totals * run:
                x.value = x.value.opaque(anew=True) if self.k.target.vector_constraint else total.value
                total.value = self._dot(total.value, codes, x.value)
            for total in totals if self.unit.short_steps else ():
                total.value = self.k.target.pair_sums(total.value.split(I16), codes.split(I16))


class ShortSums(IntegerSums):
    """Each lane holds two 16-bit sums: of the first two bytes of every step, and of the last two."""

    def __init__(self, k: Builder, unit: MatrixUnit, height: int, width: int) -> None:
        super().__init__(self._add_pairs, k, unit, height, width)

    def _add_pairs(self, total: Int, codes: Int, x: Int) -> Int:
        return (total.split(I16) + self.k.target.pair_products(codes, x)).split(I32).opaque()

    def results(self) -> Iterator[tuple[Index, Lanes, Int]]:
        return self.multiplied_results([self._zero() + 1] * len(self._columns))

    def multiplied_results(self, multipliers: list[Int]) -> Iterator[tuple[Index, Lanes, Int]]:
        return self.results_times_pairs([in_both_halves(multiplier).split(I16) for multiplier in multipliers])

    def results_times_pairs(self, pairs: list[Int]) -> Iterator[tuple[Index, Lanes, Int]]:
        """Times a 16-bit integer for each half of each column."""
        for row, lanes, total in super().results():
            yield row, lanes, self.k.target.pair_sums(total.split(I16), pairs[lanes.start // self.k.lanes])


def in_both_halves(x: Int) -> Int:
    return (x << 16) | (x & 0xFFFF)
