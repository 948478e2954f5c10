"""The register tile at the heart of matmuls and attention: a few rows times one panel."""

from dataclasses import dataclass

from tensorlift.backends.cpu.builder import CACHE_LINE, Kernel
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import SIZES, Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.weights.packing import Panels


def row_type(target: Target, dtype: str) -> str:
    """The type in which a tile wants its rows, given the type of its panel."""
    return "bfloat16" if dtype == "bfloat16" and target.has_bfloat16_dot else "float32"


def row_stride(depth: int) -> int:
    """Whole cache lines, and an odd number of them, so that a tile's rows do not compete for the same sets."""
    return (-(-(depth + 1) // 32) * 32) | 32


@dataclass(frozen=True)
class Tile:
    """out [height, panel width] = rows [height, depth] · panel, summed in the order of the depth."""

    panels: Panels
    row_stride: int
    out_stride: int

    def multiply(
        self, k: Kernel, height: Int, steps: Index, rows: Pointer, panel: Pointer, out: Pointer, upcoming: Pointer
    ) -> None:
        """Prefetches as many bytes from `upcoming` as it reads from the panel."""
        shape = self.panels.dtype, self.row_stride, self.out_stride
        k.call((f"tile_{self.panels.dtype}", *shape), self._emit, height, steps, rows, panel, out, upcoming)

    def _emit(self, k: Kernel, height: Int, *arguments: Pointer) -> None:
        for fixed_height in range(1, k.target.tile_rows + 1):
            with k.when(height.equals(fixed_height)):
                self._emit_height(k, fixed_height, *arguments)  # type: ignore[arg-type]

    def _emit_height(
        self, k: Kernel, height: int, steps: Int, rows: Pointer, panel: Pointer, out: Pointer, upcoming: Pointer
    ) -> None:
        per_step, dtype = self.panels.per_step, self.panels.dtype
        totals = [[Variable(k.vector(0.0)) for _ in range(k.target.tile_vectors)] for _ in range(height)]
        step_bytes = self.panels.width * per_step * SIZES[dtype]
        for step in k.range(steps):
            for line in range(0, step_bytes, CACHE_LINE):
                (upcoming.cast("byte") + (step * step_bytes + line)).prefetch()
            self._accumulate(k, totals, rows + step * per_step, panel.cast(dtype) + step * self.panels.width * per_step)
        for row, row_totals in enumerate(totals):
            for vector, total in enumerate(row_totals):
                out[Lanes(row * self.out_stride + vector * k.lanes)] = total.value

    def _accumulate(self, k: Kernel, totals: list[list[Variable[Float]]], rows: Pointer, weights: Pointer) -> None:
        vectors = [Lanes(vector * k.lanes) for vector in range(k.target.tile_vectors)]

        def add_products(columns: list[Float], offset: int) -> None:
            for row, row_totals in enumerate(totals):
                x = rows[row * self.row_stride + offset].splat()
                for total, column in zip(row_totals, columns, strict=True):
                    total.value = x.times_plus(column, total.value)

        if weights.dtype == "float32":
            add_products([weights[lanes] for lanes in vectors], 0)
        elif weights.dtype == "float16":
            add_products([k.target.from_float16(weights[lanes]) for lanes in vectors], 0)
        elif rows.dtype == "float32":
            add_products([(weights.cast("int32")[lanes] << 16).as_float() for lanes in vectors], 0)
            add_products([(weights.cast("int32")[lanes] & -65536).as_float() for lanes in vectors], 1)
        else:
            pairs = [weights.cast("int32")[lanes] for lanes in vectors]
            for row, row_totals in enumerate(totals):
                x = (rows + row * self.row_stride).cast("int32")[0].splat()
                for total, pair in zip(row_totals, pairs, strict=True):
                    total.value = k.target.bfloat16_dot(total.value, pair, x)
