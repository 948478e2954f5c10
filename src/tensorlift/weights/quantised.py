"""The quantised form of a matrix [outputs, depth].

The depth is padded with zeros and cut into blocks of 64, and a few neighbouring blocks make a group. A group's weights
are factors · R(scale · multipliers · (codes − zero)), with

    factors       a float32 for each column
    R             a rotation: the Hadamard transform within each block, and the Hartley transform across the blocks
    scale         a bfloat16
    multipliers   a small integer for each block, which only 4-bit codes have
    codes         unsigned integers

A row x is turned into R(factors · x) to meet the codes. That leaves the product unchanged, and spreads any outlier over
its whole group.

The factors come first, once for all experts and for all matrices that a kernel multiplies together. The panels follow.
A panel holds, group after group, its outputs' scales, their multipliers and their codes. A step is four neighbouring
codes, a byte each, in a 32-bit word. Steps are stored in bundles of whole words, each word for all of the panel's
outputs in turn.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tensorlift.arithmetic import ceil_div, round_up
from tensorlift.plan.statics import Stored, widened

# 64 divides the usual widths.
BLOCK = 64
BLOCK_STEPS = BLOCK // 4
# A group's sums are rescaled once, so wide groups are fast. But four blocks have 1.4 times the squared error of one.
WIDE_BLOCKS, NARROW_BLOCKS = 5, 3
# An encoder's result averages over many roundings, and hardly shows these.
WIDEST_BLOCKS = 8
# Times a 4-bit code less its zero, this still fits a byte.
MOST_MULTIPLIER = 15
# Without them, a group's mean would turn into one outlier. These bits are the first of √2's fraction.
_ROOT_2 = math.isqrt(2 << 2 * 512)
SIGNS = np.array([1.0 - 2 * ((_ROOT_2 >> bit) & 1) for bit in range(512)])

EACH_BYTE = 0x01010101
_LEAST_FACTOR = 2.0**-10
# As a multiple of the median one. It bounds the harm if a column's inputs turn out not to be large.
_MOST_INPUT_SIZE = 64.0
_CHUNK_ROWS = 64


def blocks_per_group(depth: int, bits: int, rows_are_coarse: bool, wide_groups: bool = False) -> int:
    """As many as divide the depth's blocks, so that all groups are alike.

    Multipliers win back what wide groups cost 4-bit codes. 6-bit ones are for the matrices whose errors count most, and
    8-bit ones have no precision to spare beside rows that lose half a bit.
    """
    is_narrow = bits == 6 or (bits == 8 and rows_are_coarse)
    most = NARROW_BLOCKS if is_narrow else WIDEST_BLOCKS if wide_groups and bits == 8 else WIDE_BLOCKS
    return max(count for count in range(1, most + 1) if ceil_div(depth, BLOCK) % count == 0)


def column_factors(cubes: Sequence[np.ndarray], input_sizes: np.ndarray | float = 1.0) -> np.ndarray:
    """SIGNS times the root of each column's size over its inputs' size, padded to whole blocks.

    R spreads a group's rounding error evenly, which would swamp a small column whose inputs are large. The root gives
    the least error for inputs of those sizes.
    """
    depth = cubes[0].shape[-1]
    squares = np.zeros(round_up(depth, BLOCK))
    for rows in (rows for cube in cubes for rows in _chunks(cube)):
        squares[:depth] += np.einsum("ij,ij->j", rows, rows)
    squares[:depth] /= input_sizes**2
    roots = np.maximum((squares / (squares.max() or 1)) ** 0.25, _LEAST_FACTOR)
    return (np.resize(SIGNS, len(roots)) * roots).astype(np.float32)


def gated_sizes(gate_lengths: np.ndarray, up_lengths: np.ndarray) -> np.ndarray:
    """The likely size of each result of a gated matmul, as a multiple of the median one. Experts are averaged.

    A few neurons have long rows in both matrices, and results that can be a thousand times the others'. Short rows
    say little, since a bias or a sigmoid can make up for them, so no size is below 1.
    """
    sizes = np.sqrt(np.square(gate_lengths * up_lengths).mean(0))
    return np.clip(sizes / (np.median(sizes) or np.inf), 1, _MOST_INPUT_SIZE)


def row_lengths(cube: Stored) -> np.ndarray:
    """[experts, outputs]"""
    assert isinstance(cube, np.ndarray), "coded matrices are not quantised again"
    squares = np.concatenate([np.einsum("ij,ij->i", rows, rows) for rows in _chunks(cube)])
    return np.sqrt(squares).reshape(cube.shape[:2])


def _chunks(cube: np.ndarray) -> Iterator[np.ndarray]:
    """A few rows at a time in float64, where no square overflows."""
    for matrix in cube:
        for start in range(0, len(matrix), _CHUNK_ROWS):
            yield widened(matrix[start : start + _CHUNK_ROWS]).astype(np.float64)


class QuantisedPanels(NamedTuple):
    bits: int  # 4, 6 or 8
    width: int
    depth: int
    blocks: int  # in a group
    is_unpacked: bool = False  # whether each code has a byte of its own, whatever its bits

    @property
    def dtype(self) -> str:
        return f"int{self.bits}"

    @property
    def zero(self) -> int:
        return 1 << (self.bits - 1)

    @property
    def group_depth(self) -> int:
        return self.blocks * BLOCK

    @property
    def group_steps(self) -> int:
        return self.blocks * BLOCK_STEPS

    @property
    def groups(self) -> int:
        return ceil_div(self.depth, self.group_depth)

    @property
    def has_multipliers(self) -> bool:
        return self.bits == 4 and self.blocks > 1

    @property
    def stored_bits(self) -> int:
        return 8 if self.is_unpacked else self.bits

    @property
    def bundle_steps(self) -> int:
        return {4: 2, 6: 4, 8: 1}[self.stored_bits]

    @property
    def bundle_words(self) -> int:
        return self.bundle_steps * self.stored_bits // 8

    @property
    def step_bytes(self) -> int:
        return 4 * self.width * self.stored_bits // 8

    def multipliers_offset(self, block: Any) -> Any:
        """In bytes from the start of its group, like the next two."""
        return self.width * (2 + block)

    @property
    def codes_offset(self) -> int:
        """An even number of multipliers keeps the codes' vectors aligned."""
        return self.multipliers_offset(round_up(self.blocks, 2) if self.has_multipliers else 0)

    def word_offset(self, step: Any, word: int = 0) -> Any:
        """Of a word in the bundle that starts with this step."""
        return self.codes_offset + step * self.step_bytes + word * 4 * self.width

    @property
    def group_bytes(self) -> int:
        return self.word_offset(self.group_steps)

    @property
    def bytes(self) -> int:
        return self.groups * self.group_bytes

    @property
    def header_bytes(self) -> int:
        return 4 * self.groups * self.group_depth

    def count(self, outputs: int) -> int:
        return ceil_div(outputs, self.width)

    def bundled(self, steps: list[Any]) -> list[Any]:
        """Each word has a step in its bytes' low bits. The last step of a narrow type is spread over their high bits.

        4 bits:  bbbbaaaa
        6 bits:  ddaaaaaa ddbbbbbb ddcccccc, with d's lowest bits first
        """
        if self.stored_bits == 8:
            return steps
        spare = 8 - self.bits
        parts = ((steps[-1] >> (spare * word)) & _low_bits(spare) for word in range(self.bundle_words))
        return [step | (part << self.bits) for step, part in zip(steps[:-1], parts, strict=True)]

    def unbundled(self, words: list[Any]) -> list[Any]:
        if self.stored_bits == 8:
            return words
        spare = 8 - self.bits
        parts = [(x >> (self.bits - spare * n)) & (_low_bits(spare) << (spare * n)) for n, x in enumerate(words)]
        return [x & _low_bits(self.bits) for x in words] + [reduce(operator.or_, parts)]


def _low_bits(count: int) -> int:
    """A mask for each byte of a word."""
    return EACH_BYTE * (2**count - 1)
