"""Brings a matmul's rows into the form that its tiles read, once for the whole team."""

from collections.abc import Mapping
from dataclasses import dataclass

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import RowEmitter
from tensorlift.backends.cpu.kernels.integer_tile import IntegerTile
from tensorlift.backends.cpu.kernels.products import tile_for
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.tile import FloatTile
from tensorlift.backends.cpu.values import I64, Int, Pointer
from tensorlift.plan.formula import Formula, X
from tensorlift.weights.packing import AnyPanels


@dataclass(frozen=True)
class StageKernel:
    """A token has a row for each of `source`'s runs. It goes through the `prologue`, such as a norm, on the way."""

    panels: AnyPanels
    source: Runs
    prologue: Formula = X

    @property
    def name(self) -> str:
        return f"{'' if self.prologue == X else f'{self.prologue.name}_'}stage_{self.panels.dtype}"

    def emit(
        self,
        k: Kernel,
        tokens: Int,
        staged: Pointer,
        x: Pointer,
        vectors: Mapping[str, Pointer],
        factors: Pointer | None,
    ) -> None:
        """`factors` are a rotated matrix's, or the order of a coded one's columns."""
        tile, depth, repeat = tile_for(k.target, self.panels), self.panels.depth, len(self.source)
        rows = tile.staged(staged, tokens * repeat)
        for row in k.share(tokens * repeat):
            source = self.source.at(x, row // repeat, row % repeat)
            values = RowEmitter(k, self.prologue, dict(vectors, x=source), depth)
            if isinstance(tile, FloatTile):
                tile.stage(k, rows, row, values)
                continue
            padding = tile.panels.groups * tile.panels.group_depth - depth
            if self.prologue != X or padding:
                source = k.scratch("float32", depth + padding)
                for lanes in k.vectors(depth):
                    source[lanes] = values(lanes)
                for lanes in k.vectors(padding):
                    (source + depth)[lanes] = 0.0
            if isinstance(tile, IntegerTile):
                assert factors
                tile.stage(k, rows, row, source, factors)
            else:
                tile.stage(k, rows, row, _in_order(k, source, factors, depth, padding) if factors else source)


def _in_order(k: Kernel, x: Pointer, order: Pointer, depth: int, padding: int) -> Pointer:
    ordered = k.scratch("float32", depth + padding)
    for column in k.range(depth):
        ordered[column] = x[order.cast("int32")[column].resized(I64)]
    for lanes in k.vectors(padding):
        (ordered + depth)[lanes] = 0.0
    return ordered
