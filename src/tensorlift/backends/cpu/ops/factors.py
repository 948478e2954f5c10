"""The factors of a matrix product: where they lie, how they are packed, and the tile that multiplies them."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Pointer, Variable


class Factor(NamedTuple):
    """Lines, which are the result's rows or columns, by depth."""

    base: Pointer
    stride: Index
    along_depth: bool

    @staticmethod
    def of(array: Array, first_line: Index, along_depth: bool) -> "Factor":
        return Factor(array.at(first_line), array.strides[0 if along_depth else 1], along_depth)

    def at(self, line: Index, depth: Index) -> Pointer:
        return self.base + (line * self.stride + depth if self.along_depth else depth * self.stride + line)


class Span(NamedTuple):
    """The depths that are packed at once. With bfloat16 dot products, a step pairs one from each half."""

    start: Int
    depth: Int
    paired: bool

    @property
    def steps(self) -> Int:
        return self.depth.ceil_div(2) if self.paired else self.depth

    def along(self, factor: Factor, line: Int, steps: Lanes) -> Float:
        low = factor.at(line, self.start)[steps]
        if not self.paired:
            return low
        # An odd depth leaves the last step without a partner, and that step is always among the masked ones.
        rest = self.depth - self.steps - steps.start
        lanes = steps if steps.mask is None else low.k.first_lanes(steps.start, rest)
        return _paired(low, factor.at(line, self.start + self.steps)[lanes])

    def vectors(self, k: Kernel) -> Iterator[Lanes]:
        whole = (self.depth // 2 if self.paired else self.depth) // k.lanes * k.lanes
        yield from map(Lanes, k.range(0, whole, k.lanes))
        with k.when(self.steps > whole):
            yield k.first_lanes(whole, self.steps - whole)

    def across(self, factor: Factor, first_line: Index, lines: Lanes, step: Int) -> Float:
        low = factor.at(first_line, self.start + step)[lines]
        if not self.paired:
            return low
        partner = step + self.steps
        high = factor.at(first_line, self.start + partner.min(self.depth - 1))[lines]
        return _paired(low, (partner < self.depth).select(high, 0.0))


def _paired(low: Float, high: Float) -> Float:
    return (high.bits() | low.bits() >> 16).as_float()


def multiply_tile(k: Kernel, span: Span, strip: Factor, panel: Pointer, stride: Index) -> list[list[Float]]:
    """A tile's lines of a packed strip, times a panel whose steps are `stride` apart."""
    columns = k.whole_vectors(k.target.panel_width)
    totals = [[Variable(k.vector(0.0)) for _ in columns] for _ in range(k.target.tile_rows)]
    for step in k.range(span.steps):
        right = [(panel + step * stride)[lanes] for lanes in columns]
        for row, row_totals in enumerate(totals):
            factor = strip.at(row, step)[0].splat()
            for total, vector in zip(row_totals, right, strict=True):
                total.value = (
                    k.target.bfloat16_dot(total.value, factor.bits(), vector.bits())
                    if span.paired
                    else factor.times_plus(vector, total.value)
                )
    return [[total.value for total in row_totals] for row_totals in totals]
