"""A quantised matrix, in the one form that every format is read into and that does not depend on a CPU.

A row is cut into groups of columns, and a group may be cut into blocks. The weight that a code stands for is

    row scale · (scale · multiplier · (level − zero) − offset · minimum)

    level                  the code itself, or its entry in the codebook
    scale, offset          a float for each group
    zero                   an integer for the whole format, or for each group
    multiplier, minimum    a small integer for each block

A format leaves out the terms that it has no use for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import ml_dtypes
import numpy as np

from tensorlift.arithmetic import ceil_div

ScaleType = Literal["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu"]

# The width of a rotated format's Hadamard transform. It divides the usual depths.
ROTATED_BLOCK = 64
# The fields that have a row for each of the matrix's.
BY_ROW = ("codes", "scales", "zeros", "multipliers", "offsets", "minima", "row_scales")


class Format(NamedTuple):
    name: str  # for people: nothing may branch on it
    bits: int  # of a code
    group: int  # columns; the last group of a row may be short
    scale_type: ScaleType  # of offsets too
    codebook: tuple[float, ...] = ()
    zero: int = 0
    block: int = 0  # columns, if there are multipliers
    multiplier_bits: int = 0  # of a multiplier, with its sign if it has one, and of a minimum
    has_zeros: bool = False
    has_offsets: bool = False  # with minima, if there are blocks
    has_row_scales: bool = False
    # Our own formats: the codes stand for each group after `rotation`, and fill whole groups.
    is_rotated: bool = False


@dataclass(frozen=True, eq=False)
class Coded:
    """[..., rows, depth], or [..., depth, rows] if `is_transposed`. The arrays have rows first in both cases."""

    format: Format
    depth: int
    codes: np.ndarray  # uint8 [..., rows, columns], one in each byte
    scales: np.ndarray  # [..., rows, groups]
    zeros: np.ndarray | None = None  # uint8 [..., rows, groups]
    multipliers: np.ndarray | None = None  # int8 [..., rows, blocks]
    offsets: np.ndarray | None = None  # [..., rows, groups]
    minima: np.ndarray | None = None  # uint8 [..., rows, blocks]
    row_scales: np.ndarray | None = None  # float32 [..., rows, 1]
    order: np.ndarray | None = None  # int32 [depth]: the matrix's column for each column of codes
    factors: np.ndarray | None = None  # float32 [columns], by which a rotated format's columns are multiplied last
    is_transposed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        *leading, rows, _ = self.codes.shape
        return (*leading, self.depth, rows) if self.is_transposed else (*leading, rows, self.depth)

    @property
    def groups(self) -> int:
        return ceil_div(self.codes.shape[-1], self.format.group)

    def rearranged(self, move: Callable[[np.ndarray], np.ndarray]) -> "Coded":
        """`move` takes, drops or reshapes whole rows, and leaves the last axis alone."""
        return replace(self, **{name: move(x) for name in BY_ROW if (x := getattr(self, name)) is not None})

    def stacks_with(self, other: "Coded") -> bool:
        """Whether one staged row serves both, so that their rows can make one matrix."""
        is_alike = (self.format, self.depth, self.is_transposed) == (other.format, other.depth, other.is_transposed)
        return is_alike and _equal(self.order, other.order) and _equal(self.factors, other.factors)

    def values(self) -> np.ndarray:
        """As float32, in the order of operations that the formats' own libraries use."""
        form, columns = self.format, self.codes.shape[-1]

        def spread(values: np.ndarray, width: int) -> np.ndarray:
            return np.repeat(values.astype(np.float32), width, axis=-1)[..., :columns]

        def by_column(of_groups: np.ndarray, of_blocks: np.ndarray | None) -> np.ndarray:
            return spread(of_groups, form.group) * (1 if of_blocks is None else spread(of_blocks, form.block))

        levels = np.array(form.codebook or range(1 << form.bits), np.float32)[self.codes]
        levels -= form.zero if self.zeros is None else spread(self.zeros, form.group)
        scales = self.scales if self.row_scales is None else self.scales.astype(np.float32) * self.row_scales
        weights = by_column(scales, self.multipliers) * levels
        if self.offsets is not None:
            weights -= by_column(self.offsets, self.minima) * (1 if self.row_scales is None else self.row_scales)
        if form.is_rotated:
            weights = (weights.reshape(-1, form.group) @ rotation(form.group)).reshape(weights.shape) * self.factors
        weights = weights[..., : self.depth] if self.order is None else weights[..., np.argsort(self.order)]
        return weights.swapaxes(-1, -2) if self.is_transposed else weights


def concatenated(parts: Sequence[Coded], axis: int = -2) -> Coded:
    """Along any axis of the arrays but the last. The parts must stack with each other."""
    assert all(map(parts[0].stacks_with, parts))
    present = [name for name in BY_ROW if getattr(parts[0], name) is not None]
    return replace(parts[0], **{name: np.concatenate([getattr(x, name) for x in parts], axis) for name in present})


def scale_dtype(name: ScaleType) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def hartley(size: int) -> np.ndarray:
    """A symmetric matrix whose square is size · I. For sizes of 1, 2 and 4, its entries are ±1."""
    angles = 2 * np.pi / size * np.outer(range(size), range(size))
    return (np.cos(angles) + np.sin(angles)).round(12)


def rotation(group: int) -> np.ndarray:
    """Hadamard within each block, and Hartley across the blocks. It is symmetric, and its square is group · I."""
    places = np.arange(ROTATED_BLOCK)
    hadamard = np.where(np.bitwise_count(places[:, None] & places) & 1, -1, 1)
    return np.kron(hartley(group // ROTATED_BLOCK), hadamard).astype(np.float32)


def _equal(first: np.ndarray | None, second: np.ndarray | None) -> bool:
    return first is second or (first is not None and second is not None and np.array_equal(first, second))
