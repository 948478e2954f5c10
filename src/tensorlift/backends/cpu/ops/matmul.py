"""Products of large matrices in any layout and floating type, summed in float32.

PyTorch owns the weights and may change them, so each call packs them afresh: a block of the right factor for the
second-level cache, and a few rows of the left one at a time for the first.
"""

from collections.abc import Iterator

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.factors import Depths, factor, unit_for
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.shuffles import transposed
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Variable

# Whole tiles and whole vectors on every target.
STRIP_ROWS = 96
BLOCK_ROWS, BLOCK_COLS = 6 * STRIP_ROWS, 256
_STEPS = 256


def matmul(
    k: Kernel, y: Array, a: Array, b: Array, bias: Array | None, height: Int, a_along_depth: bool, b_along_depth: bool
) -> None:
    """y [M, N] = a [M, K]·b [N, K]ᵀ + bias [N], all of one type, in blocks of `height` rows.

    A factor is contiguous along the depth, which is summed over, or else along its other axis.
    """
    block, (rows, cols) = Block(k, a.base.dtype), y.shape
    a_stride, b_stride = a.strides[0 if a_along_depth else 1], b.strides[0 if b_along_depth else 1]
    down = rows.ceil_div(height)
    for item in k.balance(down * cols.ceil_div(BLOCK_COLS)):
        top, left = item % down * height, item // down * BLOCK_COLS
        block.start((rows - top).min(height), (cols - left).min(BLOCK_COLS))
        block.add(factor(a.at(top), a_stride, a_along_depth), factor(b.at(left), b_stride, b_along_depth), a.shape[1])
        for row, lanes, total in block.results():
            (y.at(top + row) + left)[lanes] = total + bias.at(left)[lanes] if bias else total


class Block:
    """Up to BLOCK_ROWS × BLOCK_COLS sums of products of factors in this type, in a thread's own memory."""

    def __init__(self, k: Kernel, dtype: str) -> None:
        self._k, self._unit = k, unit_for(k, dtype)
        self._sums = Matrix.scratch(k, BLOCK_ROWS, BLOCK_COLS)
        self._panels = k.scratch("float32", _STEPS * BLOCK_COLS)

    def start(self, rows: Int, cols: Int) -> None:
        self._rows, self._cols, self._added = rows, cols, Variable(self._k.index(0))

    def add(self, left: Matrix, right: Matrix, depth: Int) -> None:
        k, unit = self._k, self._unit
        reach = _STEPS * unit.depth_per_step
        # An empty sum still has its zeros written.
        for start in k.range(0, depth.max(1), reach):
            depths = Depths(start, (depth - start).min(reach), unit)
            self._pack_panels(right, depths)
            for column in k.range(0, self._cols, unit.width):
                depths.as_right(k, self._panel(column), unit.width)
            for top in k.range(0, self._rows, STRIP_ROWS):
                rows = (self._rows - top).min(STRIP_ROWS)
                strip = depths.as_left(k, self._pack_strip(left, depths, top, rows), rows, STRIP_ROWS, _STEPS)
                for row in k.range(0, rows, unit.height):
                    for column in k.range(0, self._cols, unit.width):
                        self._tile(depths, strip.starting_at(row), top + row, column)
            self._added.value += 1

    def results(self) -> Iterator[tuple[Int, Lanes, Float]]:
        for row in self._k.range(self._rows):
            for lanes in self._k.vectors(self._cols):
                yield row, lanes, self._sums.row(row)[Lanes(lanes.start)]

    def _panel(self, column: Index) -> Matrix:
        """From this column on."""
        width = self._unit.width
        return Matrix(self._panels + (column // width * (width * _STEPS) + column % width), width)

    def _pack_panels(self, right: Matrix, depths: Depths) -> None:
        k = self._k
        if not right.has_contiguous_rows:
            for step in k.range(depths.steps):
                for lanes in k.vectors(self._cols):
                    right.at(lanes.start, depths.start + step + 8).prefetch()
                    self._panel(lanes.start).row(step)[Lanes(0)] = depths.across(right, 0, lanes, step)
            return
        for column in k.range(0, self._cols, k.lanes):
            lines = [(column + number).min(self._cols - 1) for number in range(k.lanes)]
            for steps in depths.vectors(k):
                for line in lines:
                    right.at(line + k.lanes, depths.start + steps.start).prefetch()
                for number, vector in enumerate(transposed([depths.along(right, line, steps) for line in lines])):
                    self._panel(column).row(steps.start + number)[Lanes(0)] = vector

    def _pack_strip(self, left: Matrix, depths: Depths, top: Int, rows: Int) -> Matrix:
        """[rows, steps], contiguous along the same axis as the factor."""
        k = self._k
        if left.has_contiguous_rows:
            strip = Matrix.scratch(k, STRIP_ROWS, _STEPS)
            for row in k.range(rows):
                for steps in depths.vectors(k):
                    left.at(top + row + 4, depths.start + steps.start).prefetch()
                    strip.row(row)[Lanes(steps.start)] = depths.along(left, top + row, steps)
            return strip
        strip = Matrix.scratch(k, _STEPS, STRIP_ROWS)
        for step in k.range(depths.steps):
            for lanes in k.vectors(rows):
                left.at(top + lanes.start, depths.start + step + 16).prefetch()
                strip.row(step)[Lanes(lanes.start)] = depths.across(left, top, lanes, step)
        return strip.T

    def _tile(self, depths: Depths, strip: Matrix, top: Int, left: Int) -> None:
        """Rows and columns past the block's hold leftovers, and their sums are never read."""
        k, totals, resumes = self._k, self._sums.starting_at(top, left), self._added.value > 0
        sums = self._unit.sums(k)
        if self._unit.has_tile_registers:
            with k.when(resumes):
                sums.load(totals)
            sums.add(strip, self._panel(left), depths.steps)
            sums.store(totals)
            return
        # Vector units sum each part of the depth on its own, which is the more accurate.
        for number in range(self._unit.height):
            totals.row(number).prefetch_all(self._unit.width)
        sums.add(strip, self._panel(left), depths.steps)
        for row, lanes, total in sums.results():
            totals.row(row)[lanes] = total + resumes.select(totals.row(row)[lanes], 0.0)
