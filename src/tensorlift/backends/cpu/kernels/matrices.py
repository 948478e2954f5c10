"""Small float32 matrices in a thread's own memory: their products and transposes."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import row_sum
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.shuffles import transposed
from tensorlift.backends.cpu.targets.units import Sums
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Pointer

# Divides every size that is padded to whole vectors, so that no product has a ragged tile.
TILE_ROWS = 4


class Factors(NamedTuple):
    """left·right, over `depth`. Of a triangular left factor, the zeros are skipped."""

    left: Matrix
    right: Matrix
    depth: Index
    triangle: Literal["lower", "upper"] | None = None


def dot(k: Kernel, cols: Index, left: Pointer, right: Pointer) -> Float:
    return row_sum(k, cols, lambda lanes: left[lanes] * right[lanes])


def products(k: Kernel, rows: Index, cols: int, *terms: Factors) -> Iterator[tuple[Int, Lanes, Float]]:
    """Yields each vector of the terms' sum, with its place. `rows` is a multiple of TILE_ROWS, and `cols` of lanes."""
    unit = k.target.unit("float32")
    # A tile of fewer rows than the unit's may be wider, but needs more registers for the right factor.
    width = max(unit.width, unit.height * unit.width // 6 // k.lanes * k.lanes)
    for left, columns in _strips(k, cols, width):
        for top in k.range(0, rows, TILE_ROWS):
            yield from tile(unit.sums(k, TILE_ROWS, columns), top, left, *terms)


def row_product(k: Kernel, row: Int, cols: int, term: Factors) -> Iterator[tuple[Int, Lanes, Float]]:
    """One row of a product. It takes eight sums to hide the latency of a multiplication."""
    for left, columns in _strips(k, cols, 8 * k.lanes):
        yield from tile(k.target.unit("float32").sums(k, 1, columns), row, left, term)


def _strips(k: Kernel, cols: int, width: int) -> Iterator[tuple[Index, int]]:
    """The first column and the width of each."""
    whole = cols // width * width
    for left in k.range(0, whole, width) if whole else ():
        yield left, width
    if cols > whole:
        yield whole, cols - whole


def tile(sums: Sums, top: Int, left: Index, *terms: Factors) -> Iterator[tuple[Int, Lanes, Float]]:
    """The diagonal is left out for a single row, which may then solve for that row of the right factor."""
    skipped = int(sums.height == 1)
    for term in terms:
        start = top + skipped if term.triangle == "upper" else 0
        stop = top + (sums.height - skipped) if term.triangle == "lower" else term.depth
        sums.add(term.left.starting_at(top), term.right.starting_at(0, left), stop, start)
    for row, lanes, total in sums.results():
        yield top + row, Lanes(left + lanes.start), total


def transpose(k: Kernel, target: Matrix, source: Matrix, rows: Index, cols: Index) -> None:
    """Of the source's rows and columns, whole vectors' worth are moved."""
    k.call(("transpose",), _transpose, target.base, target.stride, source.base, source.stride, rows, cols)


def _transpose(k: Kernel, target: Pointer, down: Int, source: Pointer, across: Int, rows: Int, cols: Int) -> None:
    for top in k.range(0, rows, k.lanes):
        for left in k.range(0, cols, k.lanes):
            block = [source[Lanes((top + row) * across + left)] for row in range(k.lanes)]
            for row, vector in enumerate(transposed(block)):
                target[Lanes((left + row) * down + top)] = vector
