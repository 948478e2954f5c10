"""A matrix in memory, as a kernel under construction sees it."""

from __future__ import annotations

from typing import NamedTuple

from tensorlift.arithmetic import round_up
from tensorlift.backends.cpu.control import Builder
from tensorlift.backends.cpu.values import CACHE_LINE, Index, Pointer


def odd_lines(size: int) -> int:
    """At least this many bytes, in an odd number of cache lines. Rows so far apart spread over a cache's sets."""
    return round_up(size, CACHE_LINE) | CACHE_LINE


class Matrix(NamedTuple):
    """Both strides count elements."""

    base: Pointer
    stride: Index
    column_stride: Index = 1

    @staticmethod
    def scratch(k: Builder, rows: int, cols: int) -> Matrix:
        stride = odd_lines(4 * cols) // 4
        return Matrix(k.scratch("float32", rows * stride), stride)

    @property
    def T(self) -> Matrix:
        return Matrix(self.base, self.column_stride, self.stride)

    @property
    def has_contiguous_rows(self) -> bool:
        return isinstance(self.column_stride, int) and self.column_stride == 1

    def row(self, number: Index) -> Pointer:
        return self.base + number * self.stride

    def at(self, row: Index, column: Index) -> Pointer:
        return self.row(row) + column * self.column_stride

    def starting_at(self, row: Index, column: Index = 0) -> Matrix:
        return self._replace(base=self.at(row, column))
