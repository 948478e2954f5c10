"""Kernels that copy chosen rows."""

from dataclasses import dataclass
from typing import ClassVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import widened
from tensorlift.backends.cpu.kernels.quantise import dequantise
from tensorlift.backends.cpu.kernels.widening_tile import widen_row
from tensorlift.backends.cpu.values import I64, Int, Pointer
from tensorlift.weights.coded_panels import CodedPanels
from tensorlift.weights.packing import AnyPanels, Panels
from tensorlift.weights.quantised import QuantisedPanels


@dataclass(frozen=True)
class LookupKernel:
    """Reads rows out of a packed matrix. Each token has `per_row` ids, which the caller has checked."""

    panels: AnyPanels
    per_row: int
    ids_stride: int

    @property
    def name(self) -> str:
        return f"lookup_{self.panels.dtype}"

    def emit(self, k: Kernel, rows: Int, y: Pointer, ids: Pointer, table: Pointer) -> None:
        panels = self.panels
        for item in k.share(rows * self.per_row):
            chosen = ids.cast("int32")[item // self.per_row * self.ids_stride + item % self.per_row].resized(I64)
            panel = table.cast("byte") + panels.header_bytes + chosen // panels.width * panels.bytes
            target, column = y + item * panels.depth, chosen % panels.width
            if isinstance(panels, Panels):
                _copy_row(k, panels, target, panel, column)
            elif isinstance(panels, CodedPanels):
                _widen_row(k, panels, target, table.cast("int32"), panel, column)
            else:
                _dequantise_row(k, panels, target, table.cast("float32"), panel, column)


def _copy_row(k: Kernel, panels: Panels, y: Pointer, panel: Pointer, column: Int) -> None:
    first, per_step = panel.cast(panels.dtype) + column * panels.per_step, panels.per_step
    if panels.width == 1:
        for lanes in k.vectors(panels.depth):
            y[lanes] = widened(first[lanes], panels.dtype)
        return
    for d in k.range(panels.depth):
        y[d] = widened(first[d // per_step * (panels.width * per_step) + d % per_step], panels.dtype)


def _widen_row(k: Kernel, panels: CodedPanels, y: Pointer, order: Pointer, panel: Pointer, column: Int) -> None:
    padded = k.scratch("float32", panels.groups * panels.group_depth)
    widen_row(k, panels, padded, panel, column)
    for d in k.range(panels.depth):
        y[order[d].resized(I64) if panels.format.has_order else d] = padded[d]


def _dequantise_row(
    k: Kernel, panels: QuantisedPanels, y: Pointer, factors: Pointer, panel: Pointer, column: Int
) -> None:
    padded = k.scratch("float32", panels.groups * panels.group_depth)
    for group in k.range(panels.groups):
        start = group * panels.group_depth
        dequantise(k, panels, padded + start, panel + group * panels.group_bytes, factors + start, column)
    for lanes in k.vectors(panels.depth):
        y[lanes] = padded[lanes]


@dataclass(frozen=True)
class SelectKernel:
    name: ClassVar[str] = "select_rows"

    width: int

    def emit(self, k: Kernel, rows: Int, y: Pointer, x: Pointer, chosen: Pointer) -> None:
        for row in k.share(rows):
            source = x + chosen.cast("int64")[row] * self.width
            for lanes in k.vectors(self.width):
                (y + row * self.width)[lanes] = source[lanes]
