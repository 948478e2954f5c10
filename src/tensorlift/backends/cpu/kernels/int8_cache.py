"""Keys and values in 8 bits.

A head's key or value is rotated, which spreads an outlier over its channels, and rounded to signed bytes with one
bfloat16 scale. That reads no other token, so the codes do not depend on the chunking. Every floating type holds the
codes exactly, so they are multiplied on the same unit as a cache of floats. The scales go into the scores and weights.
"""

import math
from functools import partial

import numpy as np

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.integer_rows import rounded
from tensorlift.backends.cpu.kernels.maths import widened
from tensorlift.backends.cpu.kernels.rotation import LEAST_ABSMAX, hadamard
from tensorlift.backends.cpu.kernels.tile import FloatTile, TileCall
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import I8, I16, I32, Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.checkpoint.coded import hartley
from tensorlift.weights.packing import Panels

_WIDEST_HADAMARD = 256
# The Hartley transform's work grows with the square of this.
_MOST_MIXED_BLOCKS = 16
# The best of so many scales has about a fifth less squared error than the first.
_CANDIDATES = 8
_NAN_BITS = 0x7FC0


class BytePanels(Panels):
    """Signed bytes [depth, width], which are multiplied as panels of `dtype` are."""

    @property
    def step_bytes(self) -> int:
        return self.width * self.per_step


class ByteTile(FloatTile):
    """For `BytePanels`."""

    def __init__(self, target: Target, panels: Panels) -> None:
        super().__init__(target, panels, streams_rows=False)
        self.unpacked_bytes = 4 * panels.width * self.slice_steps * self._spread
        self.takes_pairs = not self.unit.has_tile_registers
        if self.unit.has_tile_registers:
            self.fewest_unpacking = 1

    @property
    def _form(self) -> str:
        return f"int8_as_{self.panels.dtype}"

    def _widened(self, piece: Pointer, step: Index) -> list[list[Float]]:
        panels, columns = self.panels, piece.k.whole_vectors(self.panels.width)
        rows = [piece + (step * panels.step_bytes + n * panels.width) for n in range(panels.per_step)]
        floats = [[row[lanes].sign_extended(I32).to_float() for lanes in columns] for row in rows]
        if self.unit.dtype == "float32":
            return floats
        # A code's lower 16 bits are zeros in float32.
        return [[((low.bits() >> 16) | high.bits()).as_float() for low, high in zip(*floats, strict=True)]]

    def _prefetch_pair(self, k: Kernel, panel: Pointer, offset: Int) -> None:
        """As one stream. The panels are short, and a key's differ in size from a value's, so two would leave gaps."""
        (panel + (2 * offset + k.target.stream_ahead_bytes)).prefetch_all(2 * self.panels.step_bytes)

    def multiply(self, k: Kernel, call: TileCall, is_unpacked: bool) -> None:
        """Tile registers take only unpacked pieces."""
        if is_unpacked or not self.unit.has_tile_registers:
            super().multiply(k, call, is_unpacked)


def _blocks(size: int) -> tuple[int, int]:
    """The size of the Hadamard transform, and the number of its blocks that are mixed."""
    block = min(size & -size, _WIDEST_HADAMARD)
    return block, size // block if size // block <= _MOST_MIXED_BLOCKS else 1


def rotation_gain(size: int) -> int:
    """Rotating twice multiplies a head by this, and rotating two heads multiplies their dot product by it."""
    return math.prod(_blocks(size))


def rotate(k: Kernel, y: Pointer, x: Pointer, size: int) -> None:
    """Hadamard within each block of a head, and Hartley across the blocks."""
    k.call(("rotate_head", size), partial(_emit_rotate, size), y, x)


def _emit_rotate(size: int, k: Kernel, y: Pointer, x: Pointer) -> None:
    block, mixed = _blocks(size)
    within = k.stack("float32", size) if mixed > 1 else y
    for first in map(Lanes, k.range(0, size, block)) if block > k.lanes else k.vectors(size):
        places = [first._replace(start=first.start + offset) for offset in range(0, block, k.lanes)]
        for lanes, value in zip(places, hadamard([x[lanes] for lanes in places], block), strict=True):
            within[lanes] = value
    if mixed > 1:
        factors = k.table(hartley(mixed).astype(np.float32).view(np.int32).ravel().tolist()).cast("float32")
        for row in k.range(mixed):
            for lanes in k.vectors(block):
                total = Variable(k.vector(0.0))
                for column in k.range(mixed):
                    total.value = (within + column * block)[lanes].fma(factors[row * mixed + column], total.value)
                (y + row * block)[lanes] = total.value


def quantise(k: Kernel, codes: Pointer, scale: Pointer, x: Pointer, size: int) -> None:
    """Of a head's rotation, padded to whole vectors. A NaN or an infinity in x makes the scale NaN."""
    k.call(("quantise_head", size), partial(_emit_quantise, size), codes, scale, x)


def _emit_quantise(size: int, k: Kernel, codes: Pointer, scale: Pointer, x: Pointer) -> None:
    rotated, absmax = k.stack("float32", size), Variable(k.vector(LEAST_ABSMAX))
    rotate(k, rotated, x, size)
    for lanes in k.vectors(size):
        absmax.value = absmax.value.max(abs(rotated[lanes]))
    # The candidates are the least bfloat16 that keeps the codes within ±127, and those that follow it.
    least = ((absmax.value.across(Float.max) / 127.0).bits() + 0xFFFF) >> 16
    best, least_error = Variable(least * 0 + _NAN_BITS), Variable(k.scalar(math.inf))
    for number in k.range(_CANDIDATES):
        bits = least + number.resized(I32)
        step, errors = widened(bits, "bfloat16"), Variable(k.vector(0.0))
        inverse = 1.0 / step
        for lanes in k.vectors(size):
            error = rotated[lanes].fma(inverse, -rounded(rotated[lanes], inverse).to_float())
            errors.value = error.fma(error, errors.value)
        # In units of the first step, since the squares of a very large or small head would leave float32's range.
        growth = step / widened(least, "bfloat16")
        total = errors.value.across(Float.__add__) * growth * growth
        is_better = (total < least_error.value) & (step < math.inf)
        best.value, least_error.value = is_better.select(bits, best.value), is_better.select(total, least_error.value)
    scale[0], inverse = best.value.resized(I16), 1.0 / widened(best.value, "bfloat16")
    for lanes in k.vectors(size):
        codes[Lanes(lanes.start)] = rounded(rotated[lanes], inverse).resized(I8)
