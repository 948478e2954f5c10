"""A low-rank update (LoRA) of N rows, with float32 factors `down` [R, I] and `up` [R, O].

    narrow = scale·x·downᵀ        y = base + narrow·up

The backward pass is the same product with the factors exchanged, and one sum over the rows for each factor.

The rank R is too small to repay packing, so tiles read x and write y where they lie, in their own types. A tile that
reaches past the last row or rank repeats that one, and so stores the same values twice.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.targets.units import Decoded
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Pointer, Variable

# A tile's 12 sums and their operands fill AVX2's 16 registers. It is 3 rows by 4 ranks, or 4 rows by 3 vectors.
_DOT_ROWS, _DOT_RANKS = 3, 4
_TILE_ROWS, _TILE_VECTORS = 4, 3
# These rows stay in the cache while the factors pass. Tiles divide them, so no two threads write one row.
_BLOCK_ROWS = 24


def low_rank(
    k: Kernel, y: Array | None, narrow: Array, base: Array | None, x: Array, down: Array, up: Array, scale: Float
) -> None:
    """Without y, only `narrow` [N, R] is computed."""
    count = x.shape[0]
    for block in k.balance(count.ceil_div(_BLOCK_ROWS)):
        top = block * _BLOCK_ROWS
        bottom = count.min(top + _BLOCK_ROWS)
        for ranks in _groups(k, 0, down.shape[0], _DOT_RANKS):
            for rows in _groups(k, top, bottom, _DOT_ROWS):
                _project_down(k, narrow, x, down, scale, rows, ranks)
        if y:
            for rows in _groups(k, top, bottom, _TILE_ROWS):
                for columns in _strips(k, 0, y.shape[1]):
                    for row, lanes, value in _tile(k, _Lines(rows, narrow.at), up, columns, 0, up.shape[0]):
                        y.at(row)[lanes] = base.at(row)[lanes] + value if base else value


def low_rank_factor_backward(k: Kernel, dfactor: Array, narrow: Array, wide: Array) -> None:
    """dfactor [R, C] = narrow [N, R]ᵀ·wide [N, C]. Threads share the columns, so no sum depends on their number."""
    count, cols = wide.shape
    width = _TILE_VECTORS * k.lanes
    strips = cols.ceil_div(width)
    left = cols.min(k.thread * strips // k.threads * width)
    right = cols.min((k.thread + 1) * strips // k.threads * width)
    for rank in k.range(dfactor.shape[0]):
        for lanes in k.vectors(right - left):
            (dfactor.at(rank) + left)[lanes] = 0.0
    for top in k.range(0, count, _BLOCK_ROWS):
        bottom = count.min(top + _BLOCK_ROWS)
        for ranks in _groups(k, 0, dfactor.shape[0], _TILE_ROWS):
            for columns in _strips(k, left, right):
                sums = _tile(k, _Lines(ranks, lambda rank, row: narrow.at(row, rank)), wide, columns, top, bottom)
                # All loads come before the stores, or a repeated rank would be added twice.
                totals = [(rank, lanes, dfactor.at(rank)[lanes] + value) for rank, lanes, value in sums]
                for rank, lanes, total in totals:
                    dfactor.at(rank)[lanes] = total


def _project_down(
    k: Kernel, narrow: Array, x: Array, down: Array, scale: Float, rows: list[Int], ranks: list[Int]
) -> None:
    """The lanes run along the inputs, since there may be fewer ranks than lanes."""
    sums = [[Variable(k.vector(0.0)) for _ in rows] for _ in ranks]
    for lanes in k.vectors(x.shape[1]):
        inputs = [x.at(row)[lanes] for row in rows]
        for rank, totals in zip(ranks, sums, strict=True):
            weights = down.at(rank)[lanes]
            for total, vector in zip(totals, inputs, strict=True):
                total.value = vector.fma(weights, total.value)
    for rank, totals in zip(ranks, sums, strict=True):
        for row, total in zip(rows, totals, strict=True):
            narrow.at(row)[rank] = total.value.across(Float.__add__) * scale


class _Lines(NamedTuple):
    """A tile's rows of the left factor, some of which may be the same."""

    numbers: list[Int]
    element: Callable[[Int, Index], Pointer]

    def at(self, row: Index, column: Index) -> Pointer:
        assert isinstance(row, int)
        return self.element(self.numbers[row], column)


def _tile(
    k: Kernel, left: _Lines, right: Array, columns: list[Lanes], start: Index, stop: Int
) -> Iterator[tuple[Int, Lanes, Float]]:
    """Yields each vector of left·right over these steps, with its place."""
    sums = k.target.unit("float32").sums(k, len(left.numbers), len(columns) * k.lanes)
    sums.add(left, Decoded(1, lambda step: [[right.at(step)[lanes] for lanes in columns]]), stop, start)
    for (row, lanes), (*_, total) in zip(product(left.numbers, columns), sums.results(), strict=True):
        yield row, lanes, total


def _groups(k: Kernel, start: Index, stop: Int, size: int) -> Iterator[list[Int]]:
    """Covers range(start, stop), `size` indices at a time. The last index is repeated to fill its group."""
    for first in k.range(start, stop, size):
        yield [(first + offset).min(stop - 1) for offset in range(size)]


def _strips(k: Kernel, start: Index, stop: Int) -> Iterator[list[Lanes]]:
    """Covers these columns by a tile's width, and then the rest by single vectors."""
    width = _TILE_VECTORS * k.lanes
    rest = stop - (stop - start) % width
    for left in k.range(start, rest, width):
        yield [Lanes(left + offset) for offset in range(0, width, k.lanes)]
    for lanes in k.vectors(stop - rest):
        yield [Lanes(rest + lanes.start, lanes.mask)]
