"""Products of large matrices in any layout and floating type, summed in float32.

PyTorch owns the weights and may change them, so each call packs them afresh: a block of the right factor for the
second-level cache, and a few rows of the left one at a time for the first.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.ops.factors import Factor, Span, multiply_tile
from tensorlift.backends.cpu.ops.matrices import transposed
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Pointer, Variable

# Whole tiles and whole vectors on every target.
STRIP_ROWS = 48
BLOCK_ROWS, BLOCK_COLS = 11 * STRIP_ROWS, 256
_STEPS = 256


@dataclass(frozen=True)
class Layouts:
    """Whether each factor is contiguous along the axis that is summed over. If not, it is along the other."""

    left: bool
    right: bool


def matmul(k: Kernel, layouts: Layouts, y: Array, a: Array, b: Array, bias: Array | None, height: Int) -> None:
    """y [M, N] = a [M, K]·b [N, K]ᵀ + bias [N], in blocks of `height` rows."""
    block, (rows, cols) = Block(k), y.shape
    down = rows.ceil_div(height)
    for item in k.balance(down * cols.ceil_div(BLOCK_COLS)):
        top, left = item % down * height, item // down * BLOCK_COLS
        block.start((rows - top).min(height), (cols - left).min(BLOCK_COLS))
        block.add(Factor.of(a, top, layouts.left), Factor.of(b, left, layouts.right), a.shape[1])
        for row, lanes, total in block.results():
            (y.at(top + row) + left)[lanes] = total + bias.at(left)[lanes] if bias else total


class Block:
    """Up to BLOCK_ROWS × BLOCK_COLS sums of products, in a thread's own memory."""

    def __init__(self, k: Kernel) -> None:
        self._k, self._width = k, k.target.panel_width
        self._sums = k.scratch("float32", BLOCK_ROWS * BLOCK_COLS)
        self._panels = k.scratch("float32", _STEPS * BLOCK_COLS)
        self._strip = k.scratch("float32", STRIP_ROWS * _STEPS)

    def start(self, rows: Int, cols: Int) -> None:
        self._rows, self._cols, self._added = rows, cols, Variable(self._k.index(0))

    def add(self, left: Factor, right: Factor, depth: Int) -> None:
        k = self._k
        paired = k.target.has_bfloat16_dot and left.base.dtype == right.base.dtype == "bfloat16"
        reach = _STEPS * (1 + paired)
        # An empty sum still has its zeros written.
        for start in k.range(0, depth.max(1), reach):
            span = Span(start, (depth - start).min(reach), paired)
            self._pack_panels(right, span)
            for top in k.range(0, self._rows, STRIP_ROWS):
                rows = (self._rows - top).min(STRIP_ROWS)
                strip = self._pack_strip(left, span, top, rows)
                for row in k.range(0, rows, k.target.tile_rows):
                    for column in k.range(0, self._cols, self._width):
                        self._tile(span, strip._replace(base=strip.at(row, 0)), top + row, column)
            self._added.value += 1

    def results(self) -> Iterator[tuple[Int, Lanes, Float]]:
        for row in self._k.range(self._rows):
            for lanes in self._k.vectors(self._cols):
                yield row, lanes, self._sums[Lanes(row * BLOCK_COLS + lanes.start)]

    def _panel(self, column: Index) -> Pointer:
        return self._panels + (column // self._width * (self._width * _STEPS) + column % self._width)

    def _pack_panels(self, right: Factor, span: Span) -> None:
        k = self._k
        if not right.along_depth:
            for step in k.range(span.steps):
                for lanes in k.vectors(self._cols):
                    right.at(lanes.start, span.start + step + 8).prefetch()
                    self._panel(lanes.start)[Lanes(step * self._width)] = span.across(right, 0, lanes, step)
            return
        for column in k.range(0, self._cols, k.lanes):
            lines = [(column + number).min(self._cols - 1) for number in range(k.lanes)]
            for steps in span.vectors(k):
                for line in lines:
                    right.at(line + k.lanes, span.start + steps.start).prefetch()
                for number, vector in enumerate(transposed([span.along(right, line, steps) for line in lines])):
                    self._panel(column)[Lanes((steps.start + number) * self._width)] = vector

    def _pack_strip(self, left: Factor, span: Span, top: Int, rows: Int) -> Factor:
        k, strip = self._k, Factor(self._strip, _STEPS if left.along_depth else STRIP_ROWS, left.along_depth)
        if left.along_depth:
            for row in k.range(rows):
                for steps in span.vectors(k):
                    left.at(top + row + 4, span.start + steps.start).prefetch()
                    strip.at(row, 0)[Lanes(steps.start)] = span.along(left, top + row, steps)
        else:
            for step in k.range(span.steps):
                for lanes in k.vectors(rows):
                    left.at(top + lanes.start, span.start + step + 16).prefetch()
                    strip.at(0, step)[Lanes(lanes.start)] = span.across(left, top, lanes, step)
        return strip

    def _tile(self, span: Span, strip: Factor, top: Int, left: Int) -> None:
        """Rows and columns past the block's hold leftovers, and their sums are never read."""
        k = self._k
        sums = [self._sums + ((top + row) * BLOCK_COLS + left) for row in range(k.target.tile_rows)]
        for row_sums in sums:
            row_sums.prefetch_all(self._width)
        totals = multiply_tile(k, span, strip, self._panels + left * _STEPS, self._width)
        for row_sums, row_totals in zip(sums, totals, strict=True):
            for lanes, total in zip(k.whole_vectors(self._width), row_totals, strict=True):
                row_sums[lanes] = total + (self._added.value > 0).select(row_sums[lanes], 0.0)
