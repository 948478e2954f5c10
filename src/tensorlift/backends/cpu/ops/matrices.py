"""Small float32 matrices in a thread's own memory: their products and transposes."""

from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Pointer, Variable

# Divides every size that is padded to whole vectors, so that no product has a ragged tile.
TILE_ROWS = 4


def padded(size: int, lanes: int) -> int:
    return -(-size // lanes) * lanes


class Matrix(NamedTuple):
    base: Pointer
    stride: Index

    @staticmethod
    def scratch(k: Kernel, rows: int, cols: int) -> "Matrix":
        """Rows take an odd number of cache lines, so that a column spreads over the cache's sets."""
        stride = padded(cols, 16) | 16
        return Matrix(k.scratch("float32", rows * stride), stride)

    def row(self, number: Index) -> Pointer:
        return self.base + number * self.stride


class Term(NamedTuple):
    """left·right, or leftᵀ·right, over `depth`. Of a triangular factor, as multiplied, the zeros are skipped."""

    left: Matrix
    right: Matrix
    depth: Index
    transposed: bool = False
    triangle: Literal["lower", "upper"] | None = None

    def steps(self, k: Kernel, top: Int, height: int) -> Iterator[Int]:
        """The diagonal is left out for a single row, which may then solve for that row of `right`."""
        skipped = int(height == 1)
        first = top + skipped if self.triangle == "upper" else 0
        return k.range(first, top + (height - skipped) if self.triangle == "lower" else self.depth)

    def factor(self, row: Int, step: Int) -> Float:
        return self.left.row(step)[row] if self.transposed else self.left.row(row)[step]


def products(k: Kernel, rows: Index, cols: int, *terms: Term) -> Iterator[tuple[Int, Lanes, Float]]:
    """Yields each vector of the terms' sum, with its place. `rows` is a multiple of TILE_ROWS, and `cols` of lanes."""
    for columns in _strips(k, cols, k.target.tile_vectors):
        for top in k.range(0, rows, TILE_ROWS):
            yield from _tile(k, top, TILE_ROWS, columns, terms)


def row_product(k: Kernel, row: Int, cols: int, term: Term) -> Iterator[tuple[Int, Lanes, Float]]:
    """One row of a product. It takes eight sums to hide the latency of a multiplication."""
    for columns in _strips(k, cols, 8):
        yield from _tile(k, row, 1, columns, (term,))


def _strips(k: Kernel, cols: int, vectors: int) -> Iterator[list[Lanes]]:
    width = vectors * k.lanes
    whole = cols // width * width
    for left in k.range(0, whole, width) if whole else ():
        yield [Lanes(left + start) for start in range(0, width, k.lanes)]
    if cols > whole:
        yield [Lanes(start) for start in range(whole, cols, k.lanes)]


def _tile(
    k: Kernel, top: Int, height: int, columns: list[Lanes], terms: tuple[Term, ...]
) -> Iterator[tuple[Int, Lanes, Float]]:
    totals = [[Variable(k.vector(0.0)) for _ in columns] for _ in range(height)]
    for term in terms:
        for step in term.steps(k, top, height):
            right = [term.right.row(step)[lanes] for lanes in columns]
            for row, row_totals in enumerate(totals):
                factor = term.factor(top + row, step).splat()
                for total, vector in zip(row_totals, right, strict=True):
                    total.value = factor.times_plus(vector, total.value)
    for row, row_totals in enumerate(totals):
        for lanes, total in zip(columns, row_totals, strict=True):
            yield top + row, lanes, total.value


def transpose(k: Kernel, target: Matrix, source: Matrix, rows: Index, cols: Index) -> None:
    """Of the source's rows and columns, whole vectors' worth are moved."""
    k.call(("transpose",), _transpose, *target, *source, rows, cols)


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
