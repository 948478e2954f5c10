"""The quantised form of a matrix [outputs, depth].

The depth is padded with zeros and cut into groups. A group's weights are factors · H(scale · (codes − zero)), with a
float32 factor for each column, the Hadamard transform H, a bfloat16 scale and unsigned codes. A row x is turned into
H(factors · x) to meet the codes, which leaves the product unchanged and spreads any outlier over its whole group.

The factors come first, once for all experts and for all matrices that a kernel multiplies together. The panels follow.
A panel holds, group after group, its outputs' scales and then their codes. A step is four neighbouring codes, a byte
each, in a 32-bit lane. Steps are stored in bundles of whole words, each word for all of the panel's outputs in turn.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tensorlift.plan.statics import widened

# 64 divides the usual widths, and takes half the work on scales that 32 would.
GROUP = 64
STEPS = GROUP // 4
# Without them, a group's mean would turn into one outlier. These bits are the first of √2's fraction.
SIGNS = np.array([1.0 - 2 * (0x6A09E667F3BCC908 >> bit & 1) for bit in range(GROUP)])

_EACH_BYTE = 0x01010101
_LEAST_FACTOR = 2.0**-10
_CHUNK_ROWS = 64


def column_factors(cubes: Sequence[np.ndarray]) -> np.ndarray:
    """SIGNS times the root of each column's size, padded to whole groups.

    H spreads a group's rounding error evenly, which would swamp a small column whose inputs are large. The root gives
    the least error if nothing is known about the inputs.
    """
    squares = np.zeros(-(-cubes[0].shape[-1] // GROUP) * GROUP)
    for matrix in (matrix for cube in cubes for matrix in cube):
        for start in range(0, len(matrix), _CHUNK_ROWS):
            rows = widened(matrix[start : start + _CHUNK_ROWS]).astype(np.float64)
            squares[: rows.shape[1]] += np.einsum("ij,ij->j", rows, rows)
    roots = np.maximum((squares / (squares.max() or 1)) ** 0.25, _LEAST_FACTOR)
    return (np.resize(SIGNS, len(roots)) * roots).astype(np.float32)


class QuantisedPanels(NamedTuple):
    bits: int  # 4, 6 or 8
    width: int
    depth: int

    @property
    def dtype(self) -> str:
        return f"int{self.bits}"

    @property
    def zero(self) -> int:
        return 1 << self.bits - 1

    @property
    def groups(self) -> int:
        return -(-self.depth // GROUP)

    @property
    def bundle_steps(self) -> int:
        return 4 if self.bits == 6 else 2

    @property
    def bundle_words(self) -> int:
        return self.bundle_steps * self.bits // 8

    @property
    def bundles(self) -> int:
        """In one group."""
        return STEPS // self.bundle_steps

    @property
    def group_bytes(self) -> int:
        return self.width * (2 + GROUP * self.bits // 8)

    @property
    def bytes(self) -> int:
        return self.groups * self.group_bytes

    @property
    def header_bytes(self) -> int:
        return 4 * GROUP * self.groups

    def count(self, outputs: int) -> int:
        return -(-outputs // self.width)

    def word_offset(self, bundle: Any, word: int) -> Any:
        """In bytes, from the start of its group."""
        return (bundle * self.bundle_words + word) * (4 * self.width) + 2 * self.width

    def bundled(self, steps: list[Any]) -> list[Any]:
        """Each word has a step in its bytes' low bits. The last step of a narrow type is spread over the rest."""
        if self.bits == 8:
            return steps
        spare = 8 - self.bits
        parts = (steps[-1] >> spare * word & _EACH_BYTE * (2**spare - 1) for word in range(self.bundle_words))
        return [step | part << self.bits for step, part in zip(steps[:-1], parts, strict=True)]

    def unbundled(self, words: list[Any]) -> list[Any]:
        if self.bits == 8:
            return words
        spare = 8 - self.bits
        parts = [x >> self.bits - spare * n & _EACH_BYTE * (2**spare - 1) << spare * n for n, x in enumerate(words)]
        return [x & _EACH_BYTE * (2**self.bits - 1) for x in words] + [reduce(operator.or_, parts)]
