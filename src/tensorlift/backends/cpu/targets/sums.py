"""A tile's integer sums over one group, in the forms that CPUs can keep them. All give the same results."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tensorlift.backends.cpu.values import I16, Int, Pointer, Variable

if TYPE_CHECKING:
    from tensorlift.backends.cpu.builder import Kernel

# The bits of the float 1.5·2²³. Added to a sum below 2²², they make a float without any conversion.
BIAS = 0x4B400000

# (total, four unsigned codes per lane, four signed bytes) -> total + their dot product
Dot = Callable[[Int, Int, Int], Int]


class ByteSums:
    """A 32-bit sum for each row and output. `starts` point at BIAS − zero·Σx for each row."""

    def __init__(self, starts: list[Pointer], vectors: int, dot: Dot) -> None:
        self._dot, self._starts = dot, starts
        self._totals = [[Variable(self._first(start)) for _ in range(vectors)] for start in starts]

    def add(self, codes: list[list[Int]], rows: list[Pointer]) -> None:
        """Each vector has the codes of some steps, and each row points at its bytes for the same steps."""
        for step, columns in enumerate(zip(*codes, strict=True)):
            for row, totals in zip(rows, self._totals, strict=True):
                x = row[step].splat()
                for total, column in zip(totals, columns, strict=True):
                    total.value = self._dot(total.value, column, x)

    def results(self) -> list[list[Int]]:
        """BIAS + Σ (code − zero)·x."""
        return [[total.value for total in row] for row in self._totals]

    def _first(self, start: Pointer) -> Int:
        return start[0].splat()


class ShortSums(ByteSums):
    """Two 16-bit sums in each lane, which hold a whole group of 4-bit codes: 16 steps · 15 · 128 < 2¹⁵."""

    def __init__(self, k: Kernel, starts: list[Pointer], vectors: int) -> None:
        super().__init__(starts, vectors, lambda total, codes, x: total + k.target.pair_products(codes, x))

    def results(self) -> list[list[Int]]:
        rows = zip(super().results(), self._starts, strict=True)
        return [[start.k.target.pair_sums(total) + start[0] for total in row] for row, start in rows]

    def _first(self, start: Pointer) -> Int:
        return start.k.lane_numbers().split(I16) * 0
