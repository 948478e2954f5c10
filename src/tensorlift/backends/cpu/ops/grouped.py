"""Many sums of matrix products in one call, as experts need. Two tables say where the matrices are."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.ops.arrays import Array, Floats
from tensorlift.backends.cpu.ops.factors import factor
from tensorlift.backends.cpu.ops.matmul import BLOCK_COLS, BLOCK_ROWS, Block, Layouts
from tensorlift.backends.cpu.values import Int, Pointer


class Sum(NamedTuple):
    """A result [rows, cols], and the range of its terms. It has at least one."""

    address: Any
    stride: Any
    rows: Any
    cols: Any
    first: Any
    end: Any


class Product(NamedTuple):
    """left [rows, depth]·right [cols, depth]ᵀ. A stride is that of the axis which is not contiguous."""

    left: Any
    left_stride: Any
    right: Any
    right_stride: Any
    depth: Any


@dataclass(frozen=True)
class Types:
    factors: str
    results: str


def product_sums(
    k: Kernel, layouts: Layouts, types: Types, sums: Array, products: Array, most_rows: Int, most_cols: Int
) -> None:
    block, down, across = Block(k, types.factors), most_rows.ceil_div(BLOCK_ROWS), most_cols.ceil_div(BLOCK_COLS)

    def floats(address: Int, dtype: str) -> Floats:
        return Floats(k, address.as_pointer(dtype).raw, dtype)

    def lines(address: Int, stride: Int, along_depth: bool, first_line: Int) -> Matrix:
        return factor(floats(address, types.factors), stride, along_depth).starting_at(first_line)

    for item in k.balance(sums.shape[0] * down * across):
        job = Sum(*_fields(sums.at(item // (down * across)), Sum))
        top, left = item // across % down * BLOCK_ROWS, item % across * BLOCK_COLS
        with k.when((top < job.rows) & (left < job.cols)):
            block.start((job.rows - top).min(BLOCK_ROWS), (job.cols - left).min(BLOCK_COLS))
            for number in k.range(job.first, job.end):
                term = Product(*_fields(products.at(number), Product))
                block.add(
                    lines(term.left, term.left_stride, layouts.left, top),
                    lines(term.right, term.right_stride, layouts.right, left),
                    term.depth,
                )
            for row, lanes, total in block.results():
                (floats(job.address, types.results) + ((top + row) * job.stride + left))[lanes] = total


def _fields(row: Pointer, kind: Any) -> list[Int]:
    return [row[place] for place in range(len(kind._fields))]
