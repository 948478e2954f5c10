"""Maps, and the copies that begin a pass and its head."""

from typing import Any

import triton
import triton.language as tl

from tensorlift.backends.gpu.formulas import evaluate
from tensorlift.backends.gpu.kernels.base import Counts, Kernel, item, span_of_row
from tensorlift.backends.gpu.maths import Block, Int, Many, Pointer, kernel, load, tiles, typed
from tensorlift.plan.formula import Formula

ROWS = tl.constexpr(8)
COLUMNS = tl.constexpr(128)


def tile_grid(rows: int, width: int) -> tuple[int, int]:
    return tiles(rows, ROWS.value), tiles(width, COLUMNS.value)


@triton.jit
def own_tile(rows: Int, width: tl.constexpr) -> tuple[Block, Block, Block]:
    """This program's rows and columns in `tile_grid`, and which of their elements exist."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, col, (row < rows) & (col < width)


@triton.jit
def with_operands(values: Many, strides: tl.constexpr, operands: Many, row: Block, col: Block, mask: Block) -> Many:
    """Appends an epilogue's further inputs to the results that it starts from."""
    for n in tl.static_range(len(operands)):
        values += (load(typed(operands[n], "float32") + row * item(strides, n) + col, mask),)
    return values


class MapKernel(Kernel, frozen=True):
    """The output and then each input has a row stride, and a table of its columns unless they are contiguous."""

    formula: Formula
    width: int
    strides: tuple[int, ...]
    gathered: tuple[bool, ...]

    name = "map"

    @property
    def function(self) -> Any:
        return _map

    def grid(self, counts: Counts) -> tuple[int, ...]:
        return tile_grid(counts.rows, self.width)


@triton.jit
def _place(K: tl.constexpr, n: tl.constexpr, x: Pointer, tables: Pointer, row: Block, col: Block) -> Pointer:
    if item(K.gathered, n):
        col = tl.load(typed(tables, "int32") + n * K.width + col, col < K.width, 0)
    return typed(x, "float32") + row * item(K.strides, n) + col


@kernel
def _map(K: tl.constexpr, rows: Int, y: Pointer, tables: Pointer, others: Many) -> None:
    row, col, mask = own_tile(rows, K.width)
    inputs = ()  # type: Any
    for n in tl.static_range(len(others)):
        inputs += (load(_place(K, n + 1, others[n], tables, row, col), mask),)
    tl.store(_place(K, 0, y, tables, row, col), evaluate(K.formula, inputs), mask)


class SelectKernel(Kernel, frozen=True):
    width: int

    name = "select"

    @property
    def function(self) -> Any:
        return _select

    def grid(self, counts: Counts) -> tuple[int, ...]:
        return tile_grid(counts.rows, self.width)


@kernel
def _select(K: tl.constexpr, rows: Int, y: Pointer, x: Pointer, wanted: Pointer) -> None:
    row, col, mask = own_tile(rows, K.width)
    tl.store(y + row * K.width + col, load(x + tl.load(wanted + row, row < rows, 0) * K.width + col, mask), mask)


class InputKernel(Kernel, frozen=True):
    """Writes a pass's ids and positions where the plan expects them."""

    tile: int = 256

    name = "inputs"

    @property
    def function(self) -> Any:
        return _inputs

    def grid(self, counts: Counts) -> tuple[int, ...]:
        return (tiles(counts.rows, self.tile),)


@kernel
def _inputs(
    K: tl.constexpr, rows: Int, segments: Pointer, owners: Pointer, given: Pointer, ids: Pointer, positions: Pointer
) -> None:
    row = tl.program_id(0) * K.tile + tl.arange(0, K.tile)
    _span, position = span_of_row(segments, owners, row, rows)
    tl.store(ids + row, load(given + row, row < rows), row < rows)
    tl.store(positions + row, position.to(tl.float32), row < rows)
