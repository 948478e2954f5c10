"""Many sums of matrix products in one call, as experts need. Two tables say where the matrices are."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.factors import factor
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.ops.arrays import Array, Floats
from tensorlift.backends.cpu.ops.matmul import BLOCK_COLS, BLOCK_ROWS, Block
from tensorlift.backends.cpu.values import Int, Pointer

# A table is written in Python, and read in the kernel.
N = TypeVar("N", int, Int)


class Sum(NamedTuple, Generic[N]):
    """A result [rows, cols], and the range of its terms. It has at least one."""

    address: N
    stride: N
    rows: N
    cols: N
    first: N
    end: N


class Product(NamedTuple, Generic[N]):
    """left [rows, depth]·right [cols, depth]ᵀ. A stride is that of the axis which is not contiguous."""

    left: N
    left_stride: N
    right: N
    right_stride: N
    depth: N


class Storage(NamedTuple):
    """The matrices' types, and whether each factor is contiguous along the depth or along its other axis."""

    factors: str
    results: str
    left_along_depth: bool
    right_along_depth: bool


def product_sums(k: Kernel, storage: Storage, sums: Array, products: Array, most_rows: Int, most_cols: Int) -> None:
    block, down, across = Block(k, storage.factors), most_rows.ceil_div(BLOCK_ROWS), most_cols.ceil_div(BLOCK_COLS)

    def floats(address: Int, dtype: str) -> Floats:
        return Floats(k, address.as_pointer(dtype).raw, dtype)

    def lines(address: Int, stride: Int, along_depth: bool, first_line: Int) -> Matrix:
        return factor(floats(address, storage.factors), stride, along_depth).starting_at(first_line)

    for item in k.balance(sums.shape[0] * down * across):
        job = Sum(**_fields(sums.at(item // (down * across)), Sum._fields))
        top, left = item // across % down * BLOCK_ROWS, item % across * BLOCK_COLS
        with k.when((top < job.rows) & (left < job.cols)):
            block.start((job.rows - top).min(BLOCK_ROWS), (job.cols - left).min(BLOCK_COLS))
            for number in k.range(job.first, job.end):
                term = Product(**_fields(products.at(number), Product._fields))
                block.add(
                    lines(term.left, term.left_stride, storage.left_along_depth, top),
                    lines(term.right, term.right_stride, storage.right_along_depth, left),
                    term.depth,
                )
            for row, lanes, total in block.results():
                (floats(job.address, storage.results) + ((top + row) * job.stride + left))[lanes] = total


def _fields(row: Pointer, names: Sequence[str]) -> dict[str, Int]:
    return {name: row[place] for place, name in enumerate(names)}
