"""A tile's integer sums over one group, in the forms that CPUs can keep them. All give the same results."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from tensorlift.backends.cpu.values import I16, Int, Pointer, Variable

if TYPE_CHECKING:
    from tensorlift.backends.cpu.builder import Kernel

# (total, four unsigned codes per lane, four signed bytes) -> total + their dot product
Dot = Callable[[Int, Int, Int], Int]


class ByteSums:
    """A 32-bit sum for each row and output."""

    def __init__(self, k: Kernel, height: int, vectors: int, dot: Dot) -> None:
        self._dot = dot
        self._totals = [[Variable(k.lane_numbers() * 0) for _ in range(vectors)] for _ in range(height)]

    def add(self, codes: list[list[Int]], rows: list[Pointer]) -> None:
        """Each vector has the codes of some steps, and each row points at its bytes for the same steps."""
        for step, columns in enumerate(zip(*codes, strict=True)):
            for row, totals in zip(rows, self._totals, strict=True):
                x = row[step].splat()
                for total, column in zip(totals, columns, strict=True):
                    total.value = self._dot(total.value, column, x)

    def results(self, corrections: list[Int]) -> list[list[Int]]:
        """Σ (code − zero)·x, given −zero·Σx for each row."""
        return [[self._whole(x.value) + add for x in row] for row, add in zip(self._totals, corrections, strict=True)]

    def _whole(self, total: Int) -> Int:
        return total


class ShortSums(ByteSums):
    """Two 16-bit sums in each lane, which hold a whole group of 4-bit codes: 16 steps · 15 · 128 < 2¹⁵."""

    def __init__(self, k: Kernel, height: int, vectors: int) -> None:
        def dot(total: Int, codes: Int, x: Int) -> Int:
            return total + k.target.pair_products(codes, x)

        self._dot = dot
        self._totals = [[Variable(k.lane_numbers().split(I16) * 0) for _ in range(vectors)] for _ in range(height)]

    def _whole(self, total: Int) -> Int:
        return total.k.target.pair_sums(total)
