"""Kernels that copy chosen rows."""

from dataclasses import dataclass
from typing import ClassVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import widened
from tensorlift.backends.cpu.values import Int, Pointer
from tensorlift.weights.packing import Panels


@dataclass(frozen=True)
class LookupKernel:
    """Reads rows out of a packed matrix. Each token has `per_row` ids, as floats, which the caller has checked."""

    panels: Panels
    per_row: int
    ids_stride: int

    @property
    def name(self) -> str:
        return f"lookup_{self.panels.dtype}"

    def emit(self, k: Kernel, rows: Int, y: Pointer, ids: Pointer, table: Pointer) -> None:
        panels, per_step = self.panels, self.panels.per_step
        for item in k.share(rows * self.per_row):
            chosen = ids[item // self.per_row * self.ids_stride + item % self.per_row].to_int()
            first = table.cast(panels.dtype) + (
                chosen // panels.width * panels.elements + chosen % panels.width * per_step
            )
            for column in k.range(panels.depth):
                stored = first[column // per_step * (panels.width * per_step) + column % per_step]
                y[item * panels.depth + column] = widened(stored, panels.dtype)


@dataclass(frozen=True)
class SelectKernel:
    name: ClassVar[str] = "select_rows"

    width: int

    def emit(self, k: Kernel, rows: Int, y: Pointer, x: Pointer, chosen: Pointer) -> None:
        for row in k.share(rows):
            source = x + chosen.cast("int64")[row] * self.width
            for lanes in k.vectors(self.width):
                (y + row * self.width)[lanes] = source[lanes]
