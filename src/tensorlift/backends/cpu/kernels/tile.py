"""The register tile at the heart of matmuls and attention: a few rows times one panel."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorlift.backends.cpu.builder import CACHE_LINE, Kernel
from tensorlift.backends.cpu.kernels.maths import widened
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.weights.packing import Panels

# Enough to cover the latency of memory at full bandwidth.
STREAM_AHEAD_BYTES = 2048


def row_type(target: Target, dtype: str) -> str:
    """The type in which a tile wants its rows, given the type of its panel."""
    return "bfloat16" if dtype == "bfloat16" and target.has_bfloat16_dot else "float32"


def row_stride(depth: int) -> int:
    """Whole cache lines, and an odd number of them, so that a tile's rows do not compete for the same sets."""
    return (-(-(depth + 1) // 32) * 32) | 32


class Prefetch(NamedTuple):
    """Each step of a tile asks for the next `pace` bytes from `start` on."""

    start: Pointer
    pace: Index


def widen_panel(k: Kernel, panels: Panels, steps: Int, panel: Pointer, wide: Pointer) -> None:
    """Rewrites a 16-bit panel as a float32 one."""
    for step in k.range(steps):
        first = step * (panels.width * panels.per_step)
        for offset, columns in enumerate(_columns(k, panel.cast(panels.dtype) + first)):
            for vector, column in enumerate(columns):
                wide[Lanes(first + (offset * panels.width + vector * k.lanes))] = column


def _columns(k: Kernel, weights: Pointer) -> Iterator[list[Float]]:
    """One step of a panel in float32: a tile's width of vectors for each depth that the step holds."""
    vectors = [Lanes(vector * k.lanes) for vector in range(k.target.tile_vectors)]
    if weights.dtype == "bfloat16":
        yield [(weights.cast("int32")[lanes] << 16).as_float() for lanes in vectors]
        yield [(weights.cast("int32")[lanes] & -65536).as_float() for lanes in vectors]
    else:
        yield [widened(weights[lanes], weights.dtype) for lanes in vectors]


@dataclass(frozen=True)
class Tile:
    """out [height, panel width] = rows [height, depth] · panel, summed in the order of the depth."""

    panels: Panels
    row_stride: int
    out_stride: int

    def multiply(
        self, k: Kernel, height: Int, steps: Index, rows: Pointer, panel: Pointer, out: Pointer, prefetch: Prefetch
    ) -> None:
        key = f"tile_{self.panels.dtype}", self.row_stride, self.out_stride
        k.call(key, self._emit, height, steps, rows, panel.cast(self.panels.dtype), out, *prefetch)

    def _emit(
        self, k: Kernel, height: Int, steps: Int, rows: Pointer, panel: Pointer, out: Pointer, ahead: Pointer, pace: Int
    ) -> None:
        per_step = self.panels.per_step
        for fixed_height in range(1, k.target.tile_rows + 1):
            with k.when(height.equals(fixed_height)):
                totals = [[Variable(k.vector(0.0)) for _ in range(k.target.tile_vectors)] for _ in range(fixed_height)]
                for step in k.range(steps):
                    for line in range(0, self.panels.step_bytes, CACHE_LINE):
                        (ahead + (step * pace + line)).prefetch()
                    self._accumulate(k, totals, rows + step * per_step, panel + step * (self.panels.width * per_step))
                for row, row_totals in enumerate(totals):
                    for vector, total in enumerate(row_totals):
                        out[Lanes(row * self.out_stride + vector * k.lanes)] = total.value

    def _accumulate(self, k: Kernel, totals: list[list[Variable[Float]]], rows: Pointer, weights: Pointer) -> None:
        if rows.dtype == "bfloat16":
            pairs = [weights.cast("int32")[Lanes(vector * k.lanes)] for vector in range(k.target.tile_vectors)]
            for row, row_totals in enumerate(totals):
                pair = (rows + row * self.row_stride).cast("int32")[0].splat()
                for total, column in zip(row_totals, pairs, strict=True):
                    total.value = k.target.bfloat16_dot(total.value, column, pair)
            return
        for offset, columns in enumerate(_columns(k, weights)):
            for row, row_totals in enumerate(totals):
                x = rows[row * self.row_stride + offset].splat()
                for total, column in zip(row_totals, columns, strict=True):
                    total.value = x.times_plus(column, total.value)
