"""The register tile at the heart of matmuls and attention: a few rows times one panel."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import widened
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import CACHE_LINE, Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.weights.packing import Panels

# Enough to cover the latency of memory at full bandwidth.
STREAM_AHEAD_BYTES = 8192


def row_type(target: Target, dtype: str) -> str:
    """The type in which a tile wants its rows, given the type of its panel."""
    return "bfloat16" if dtype == "bfloat16" and target.has_bfloat16_dot else "float32"


def row_stride(depth: int) -> int:
    """Whole cache lines, and an odd number of them, so that a tile's rows do not compete for the same sets."""
    return (-(-(depth + 1) // 32) * 32) | 32


class NextPanel(NamedTuple):
    """A full tile's share of the next panel: `pace` bytes for each of its steps, from `start` on."""

    start: Pointer
    pace: Int

    def fetch(self, step: Int, step_bytes: int) -> None:
        first = self.start + step * self.pace
        first.prefetch(level=2)
        with first.k.when(self.pace > CACHE_LINE):
            (first + CACHE_LINE).prefetch_all(step_bytes - CACHE_LINE, level=2)


def stream(weights: Pointer, size: int) -> None:
    """A tile with few rows is bound by memory, and asks for what it will read shortly."""
    (weights.cast("byte") + STREAM_AHEAD_BYTES).prefetch_all(size)


def widen_panel(k: Kernel, panels: Panels, steps: Int, panel: Pointer, wide: Pointer) -> None:
    """Rewrites a 16-bit panel as a float32 one."""
    for step in k.range(steps):
        first = step * (panels.width * panels.per_step)
        for offset, columns in enumerate(_columns(k, panel.cast(panels.dtype) + first, panels.width)):
            for vector, column in enumerate(columns):
                wide[Lanes(first + (offset * panels.width + vector * k.lanes))] = column


def _columns(k: Kernel, weights: Pointer, width: int) -> Iterator[list[Float]]:
    """One step of a panel in float32: a tile's width of vectors for each depth that the step holds."""
    vectors = k.whole_vectors(width)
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
        self, k: Kernel, height: Int, steps: Index, rows: Pointer, panel: Pointer, out: Pointer, ahead: NextPanel
    ) -> None:
        key = f"tile_{self.panels.dtype}", self.panels.width, self.row_stride, self.out_stride
        k.call(key, self._emit, height, steps, rows, panel.cast(self.panels.dtype), out, *ahead)

    def _emit(
        self, k: Kernel, height: Int, steps: Int, rows: Pointer, panel: Pointer, out: Pointer, ahead: Pointer, pace: Int
    ) -> None:
        per_step, width, step_bytes = self.panels.per_step, self.panels.width, self.panels.step_bytes
        for fixed_height in range(1, k.target.tile_rows + 1):
            with k.when(height.equals(fixed_height)):
                totals = [[Variable(k.vector(0.0)) for _ in range(width // k.lanes)] for _ in range(fixed_height)]
                for step in k.range(steps):
                    weights = panel + step * (width * per_step)
                    if fixed_height < k.target.tile_rows:
                        stream(weights, step_bytes)
                    else:
                        NextPanel(ahead, pace).fetch(step, step_bytes)
                    self._accumulate(k, totals, rows + step * per_step, weights)
                for row, row_totals in enumerate(totals):
                    for vector, total in enumerate(row_totals):
                        out[Lanes(row * self.out_stride + vector * k.lanes)] = total.value

    def _accumulate(self, k: Kernel, totals: list[list[Variable[Float]]], rows: Pointer, weights: Pointer) -> None:
        if rows.dtype == "bfloat16":
            pairs = [weights.cast("int32")[lanes] for lanes in k.whole_vectors(self.panels.width)]
            for row, row_totals in enumerate(totals):
                pair = (rows + row * self.row_stride).cast("int32")[0].splat()
                for total, column in zip(row_totals, pairs, strict=True):
                    total.value = k.target.bfloat16_dot(total.value, column, pair)
            return
        for offset, columns in enumerate(_columns(k, weights, self.panels.width)):
            for row, row_totals in enumerate(totals):
                x = rows[row * self.row_stride + offset].splat()
                for total, column in zip(row_totals, columns, strict=True):
                    total.value = x.times_plus(column, total.value)
