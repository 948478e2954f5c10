"""Maps, and the copies that begin a pass and its head."""

import triton
import triton.language as tl

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.gpu.formulas import Binding, Operand, evaluate, operand
from tensorlift.backends.gpu.kernels.base import Kernel, PassSizes
from tensorlift.backends.gpu.maths import Block, Int, Many, Pointer, kernel, load, store, typed

ROWS = tl.constexpr(8)
COLUMNS = tl.constexpr(128)


class ElementKernel(Kernel, frozen=True):
    """Each program takes a tile of [rows, width]."""

    width: int

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        return ceil_div(sizes.rows, ROWS.value), ceil_div(self.width, COLUMNS.value)


@triton.jit
def own_tile(rows: Int, width: tl.constexpr) -> tuple[Block, Block, Block]:
    """This program's rows and columns in an `ElementKernel`, and which of their elements exist."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, col, (row < rows) & (col < width)


@triton.jit
def epilogue(B: tl.constexpr, results: Many, operands: Many, row: Block, col: Block, mask: Block) -> Block:
    for n in tl.static_range(len(operands)):
        results += (load(_place(operand(B, n), operands[n], None, 0, row, col), mask),)
    return evaluate(B, results, (), 0)


class MapKernel(ElementKernel, frozen=True):
    binding: Binding
    y: Operand

    name = "map"


@triton.jit
def _place(X: tl.constexpr, x: Pointer, tables: Pointer, width: tl.constexpr, row: Block, col: Block) -> Pointer:
    if X.table is not None:
        col = tl.load(typed(tables, "int32") + X.table * width + col, col < width, 0)
    return typed(x, X.dtype) + row * X.stride + col


@MapKernel.runs
@kernel
def _map(K: tl.constexpr, rows: Int, y: Pointer, tables: Pointer, operands: Many) -> None:
    row, col, mask = own_tile(rows, K.width)
    inputs = ()  # type: Many
    for n in tl.static_range(len(operands)):
        inputs += (load(_place(operand(K.binding, n), operands[n], tables, K.width, row, col), mask),)
    store(_place(K.y, y, tables, K.width, row, col), evaluate(K.binding, inputs, (), 0), mask)


class SelectKernel(ElementKernel, frozen=True):
    name = "select"


@SelectKernel.runs
@kernel
def _select(K: tl.constexpr, rows: Int, y: Pointer, x: Pointer, chosen: Pointer) -> None:
    row, col, mask = own_tile(rows, K.width)
    source = typed(x, "int32") + tl.load(chosen + row, row < rows, 0) * K.width
    tl.store(typed(y, "int32") + row * K.width + col, tl.load(source + col, mask, 0), mask)
