"""A plan's matrices as the GPU reads them: row after row, as [experts, products, outputs].

A quantised row holds its codes and then its groups' scales. They come from the CPU's quantiser, but a group is a single
block, and 6 bits become 8. A 4-bit code shares its byte with the one four places on, which `rotation` makes up for.
The factors of a quantised matrix's columns come before its rows.
"""

from collections.abc import Iterator
from functools import reduce

import msgspec
import numpy as np

from tensorlift.arithmetic import ceil_div, round_up
from tensorlift.checkpoint.coded import Coded
from tensorlift.errors import TensorliftError
from tensorlift.plan.statics import float_type
from tensorlift.weights.quantised import BLOCK, QuantisedPanels
from tensorlift.weights.store import Cubes, Placed, Quantise

# Rows start on the widest load.
_LOAD_BYTES = 16
_ROWS_PER_WRITE = 1024


class Layout(msgspec.Struct, frozen=True):
    dtype: str  # the checkpoint's
    bits: int | None
    experts: int
    products: int
    outputs: int
    depth: int

    @property
    def row_type(self) -> str:
        """Of both factors in a product."""
        return "bfloat16" if self.bits else self.dtype

    @property
    def padded_depth(self) -> int:
        return self.groups * BLOCK if self.bits else self.depth

    @property
    def groups(self) -> int:
        return ceil_div(self.depth, BLOCK)

    @property
    def zero(self) -> int:
        return (1 << (self.bits or 0)) // 2

    @property
    def code_bytes(self) -> int:
        return self.padded_depth * (self.bits or (32 if self.dtype == "float32" else 16)) // 8

    @property
    def row_bytes(self) -> int:
        return self.code_bytes + (round_up(2 * self.groups, _LOAD_BYTES) if self.bits else 0)


def rotation(bits: int) -> np.ndarray:
    """The Hadamard matrix, with its columns in the order in which a group's codes are unpacked."""
    matrix = reduce(np.kron, [np.array([[1, 1], [1, -1]])] * (BLOCK.bit_length() - 1))
    return matrix if bits == 8 else matrix[:, np.arange(BLOCK).reshape(-1, 2, 4).mT.ravel()]


def in_rows(quantise: Quantise, stored: Cubes, place: Placed, factors: np.ndarray | None) -> Iterator[np.ndarray]:
    if isinstance(first := stored[0], Coded):
        raise TensorliftError(
            f"weights stored in {first.format.name} run only on a CPU. Use the CPU, or an unquantised checkpoint"
        )
    cubes = [cube for cube in stored if isinstance(cube, np.ndarray)]
    layout = Layout(float_type(cubes[0]), stored_bits(place.bits), len(cubes[0]), len(cubes), *cubes[0].shape[1:])
    if factors is not None:
        yield factors
    for matrix in (matrix for expert in zip(*cubes, strict=True) for matrix in expert):
        for start in range(0, len(matrix), _ROWS_PER_WRITE):
            rows = np.ascontiguousarray(matrix[start : start + _ROWS_PER_WRITE])
            yield rows if factors is None else _quantised(quantise, rows, layout, factors)


def stored_bits(bits: int | None) -> int | None:
    return 8 if bits == 6 else bits


def _quantised(quantise: Quantise, rows: np.ndarray, layout: Layout, factors: np.ndarray) -> np.ndarray:
    assert layout.bits
    panels = np.concatenate(list(quantise([rows], QuantisedPanels(layout.bits, 1, layout.depth, blocks=1), factors)))
    scales, codes = np.split(panels.reshape(len(rows), layout.groups, -1), [2], 2)
    joined = np.hstack([codes.reshape(len(rows), -1), scales.reshape(len(rows), -1)])
    return np.pad(joined, [(0, 0), (0, layout.row_bytes - joined.shape[1])])
