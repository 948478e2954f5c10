"""The factors of a matrix product: where they lie, and how they are packed into the words of a matrix unit."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorlift.arithmetic import round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.matrices import transpose
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.targets.units import MatrixUnit
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Pointer


def factor(base: Pointer, stride: Index, along_depth: bool) -> Matrix:
    """Lines, which are the result's rows or columns, by depth. `stride` is that of the axis which is not contiguous."""
    return Matrix(base, stride) if along_depth else Matrix(base, stride).T


def unit_for(k: Kernel, dtype: str) -> MatrixUnit:
    """float16 factors are widened."""
    return k.target.unit("bfloat16" if dtype == "bfloat16" else "float32")


class Depths(NamedTuple):
    """The depths that are packed at once. Where a unit takes bfloat16, a step pairs one from each half."""

    start: Int
    count: Int  # type: ignore[assignment]
    unit: MatrixUnit

    @property
    def paired(self) -> bool:
        return self.unit.depth_per_step == 2

    @property
    def steps(self) -> Int:
        return self.count.ceil_div(self.unit.depth_per_step)

    def along(self, source: Matrix, line: Int, steps: Lanes) -> Float:
        low = source.at(line, self.start)[steps]
        if not self.paired:
            return low
        # An odd depth leaves the last step without a partner, and that step is always among the masked ones.
        rest = self.count - self.steps - steps.start
        lanes = steps if steps.mask is None else low.k.first_lanes(steps.start, rest)
        return _paired(low, source.at(line, self.start + self.steps)[lanes])

    def vectors(self, k: Kernel) -> Iterator[Lanes]:
        whole = self.count // self.unit.depth_per_step // k.lanes * k.lanes
        yield from map(Lanes, k.range(0, whole, k.lanes))
        with k.when(self.steps > whole):
            yield k.first_lanes(whole, self.steps - whole)

    def across(self, source: Matrix, first_line: Index, lines: Lanes, step: Int) -> Float:
        low = source.at(first_line, self.start + step)[lines]
        if not self.paired:
            return low
        partner = step + self.steps
        high = source.at(first_line, self.start + partner.min(self.count - 1))[lines]
        return _paired(low, (partner < self.count).select(high, 0.0))

    def as_right(self, k: Kernel, packed: Matrix, lines: Index) -> Matrix:
        """Pads packed words [steps, lines] to whole instructions."""
        for step in k.range(self.steps, round_up(self.steps, self.unit.steps)) if self.unit.steps > 1 else ():
            for start in k.range(0, lines, k.lanes):
                packed.row(step)[Lanes(start)] = 0.0
        return packed

    def as_left(self, k: Kernel, packed: Matrix, lines: Index, most_lines: int, most_steps: int) -> Matrix:
        """The same for words [lines, steps], which tile registers also need to lie row by row."""
        if not self.unit.has_tile_registers:
            return packed
        if not packed.has_contiguous_rows:
            by_rows = Matrix.scratch(k, most_lines, most_steps)
            transpose(k, by_rows, packed.T, self.steps, lines)
            packed = by_rows
        for line in k.range(lines):
            for lanes in k.vectors(round_up(self.steps, self.unit.steps) - self.steps):
                packed.at(line, self.steps)[lanes] = 0.0
        return packed


def _paired(low: Float, high: Float) -> Float:
    return (high.bits() | (low.bits() >> 16)).as_float()
