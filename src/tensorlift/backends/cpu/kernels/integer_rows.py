"""Rows that are staged for quantised panels: rotated, and rounded to signed bytes with one scale for each group."""

import operator
from functools import reduce
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import ROUNDER
from tensorlift.backends.cpu.kernels.rotation import LEAST_ABSMAX, mix_blocks, partners, rotate_blocks
from tensorlift.backends.cpu.targets.units import MatrixUnit
from tensorlift.backends.cpu.values import CACHE_LINE, I8, Float, Int, Lanes, Pointer, Variable
from tensorlift.weights.quantised import BLOCK, QuantisedPanels

_ROUNDER_BITS = 0x4B400000


class RowGroup(NamedTuple):
    """A group's codes, and then a cache line with the rest. Starts make up for the weights' codes being unsigned."""

    codes: Pointer
    scale: Pointer
    start: Pointer  # −128 · Σ codes
    block_starts: Pointer  # −8 · Σ codes of each block, for 4-bit weights

    @staticmethod
    def bytes(panels: QuantisedPanels) -> int:
        return panels.group_depth + CACHE_LINE

    @staticmethod
    def at(memory: Pointer, panels: QuantisedPanels) -> "RowGroup":
        words = (memory + panels.group_depth).cast("int32")
        return RowGroup(memory, words.cast("float32"), words + 1, words + 2)


def quantise_group(
    k: Kernel, panels: QuantisedPanels, unit: MatrixUnit, staged: RowGroup, x: Pointer, factors: Pointer
) -> None:
    """`unit` is the vector unit that may read them. A NaN in x makes the scale NaN."""
    rotated, absmax = k.stack("float32", panels.group_depth), Variable(k.vector(LEAST_ABSMAX))

    def find_absmax(vectors: list[Float]) -> None:
        sizes = [abs(vector) for vector in vectors]
        if unit.adds_pairs:
            # If the sum of two neighbours fits a byte too, their products with any two codes add up within 16 bits.
            sizes += [abs(vector + partners(vector, 1)) for vector in vectors]
        absmax.value = reduce(Float.max, sizes).max(absmax.value)

    rotate_blocks(k, panels.blocks, rotated, x, factors)
    mix_blocks(k, panels.blocks, rotated, find_absmax)
    staged.scale[0] = scale = absmax.value.across(Float.max) * (1 / 127)
    inverse, totals = 1.0 / scale, Variable(k.lane_numbers() * 0)
    for block in k.range(panels.blocks):
        lane_sums = _round_block(k, staged.codes + block * BLOCK, rotated + block * BLOCK, inverse)
        totals.value += lane_sums
        if panels.bits == 4:
            staged.block_starts[block] = start_word(lane_sums * -panels.zero, unit)
    staged.start[0] = totals.value.across(operator.add) * -128


def _round_block(k: Kernel, codes: Pointer, rotated: Pointer, inverse: Float) -> Int:
    """Returns the sums of the codes, lane by lane."""
    words = [rounded(rotated[lanes], inverse) for lanes in k.whole_vectors(BLOCK)]
    # Four vectors of words make one of bytes.
    for first in range(0, len(words), 4):
        a, b, c, d = words[first : first + 4]
        codes[Lanes(first * k.lanes)] = a.joined(b).joined(c.joined(d)).resized(I8)
    return reduce(operator.add, words)


def rounded(x: Float, inverse_scale: Float) -> Int:
    return x.fma(inverse_scale, ROUNDER).bits() - _ROUNDER_BITS


def start_word(lane_sums: Int, unit: MatrixUnit) -> Int:
    """As a word of the unit's sums."""
    if not unit.short_steps:
        return lane_sums.across(operator.add)
    lanes = range(lane_sums.k.lanes)
    low, high = (lane_sums.shuffled([n for n in lanes if n % 4 // 2 == half]).across(operator.add) for half in (0, 1))
    return (high << 16) | (low & 0xFFFF)
