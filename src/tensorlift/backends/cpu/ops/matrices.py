"""Small float32 matrices in a thread's own memory: their products and transposes."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import row_sum
from tensorlift.backends.cpu.matrix import Matrix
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


def transposed(block: list[Float]) -> list[Float]:
    """A square of vectors. Within groups of four lanes, shuffles are cheap; between them, whole groups move."""
    size = len(block)

    def exchanged(distance: int, pick: Callable[[int, int], int]) -> list[Float]:
        return [
            block[row & ~distance].shuffled(
                [pick(lane, bool(row & distance)) for lane in range(size)], block[row | distance]
            )
            for row in range(size)
        ]

    block = exchanged(1, lambda lane, upper: (lane & ~3) + 2 * upper + lane % 4 // 2 + lane % 2 * size)
    block = exchanged(2, lambda lane, upper: (lane & ~3) + 2 * upper + lane % 2 + lane % 4 // 2 * size)
    block = [block[(row & ~3) + (0, 2, 1, 3)[row % 4]] for row in range(size)]
    for bit in (4, 8)[: size // 8]:
        block = exchanged(bit, lambda lane, upper: (lane & ~bit) + bit * upper + bool(lane & bit) * size)  # noqa: B023
    return block
