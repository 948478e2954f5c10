"""Reads one group of a coded panel, as its format describes it. Each result has a vector for each `Lanes`."""

import operator
from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import widened
from tensorlift.backends.cpu.values import I16, I32, Float, Index, Int, Lanes, Pointer
from tensorlift.checkpoint.coded import Format
from tensorlift.weights.coded_panels import CodedPanels, Plane

# An e4m3 number is widened as these bits of a float16, where even a subnormal one is converted at full speed:
#     seeeemmm  ->  s0eeeemm m0000000
_FP8_BITS = 0xBF80
# The two types' exponents differ by this in their bias.
_FP8_BIAS = 2.0**8
_LEAST_E8M0_BITS = 1 << 22
# Four steps of products with levels of this size still add up in 16 bits: 8 · 32 · 127 < 2¹⁵.
_NARROW_REACH = 32


class IntegerLevels(NamedTuple):
    """A code's level is unit · (byte − centre). The unsigned byte is the code's entry in the table, or the code."""

    table: tuple[int, ...]
    centre: int
    reach: int  # the largest size of byte − centre
    unit: float = 1.0

    @property
    def is_wide(self) -> bool:
        return self.reach > _NARROW_REACH

    @staticmethod
    def of(form: Format) -> "IntegerLevels | None":
        """None if the format is not one for the integer units."""
        if form.has_zeros and (form.block or form.codebook):
            return None
        if not form.codebook:
            centre = form.zero if not form.has_zeros else 128 if form.bits == 8 else 0
            levels = IntegerLevels((), centre, max(centre, (1 << form.bits) - 1 - centre))
            return levels if centre == 128 or not levels.is_wide else None
        for unit in (1.0,) if form.has_offsets else (1.0, 0.5, 0.25):
            values = (np.array(form.codebook) - form.zero) / unit
            if form.bits <= 4 and (values == values.round().clip(-128, 127)).all():
                reach = int(abs(values).max())
                centre = reach if reach <= _NARROW_REACH else 128
                return IntegerLevels(tuple((values + centre).astype(int).tolist()), centre, reach, unit)
        return None


class CodedGroup:
    def __init__(self, k: Kernel, panels: CodedPanels, memory: Pointer, columns: list[Lanes] | None = None) -> None:
        """By default, for all of the panel's outputs."""
        self._k, self._panels, self._memory = k, panels, memory.cast("byte")
        self._columns = columns or k.whole_vectors(panels.width)
        self._level_unit = _FP8_BIAS if panels.is_fp8 else 1.0

    def _field(self, name: str, dtype: str = "byte", element: Index = 0) -> list[Any]:
        start = (self._memory + self._panels.offset(name)).cast(dtype) + element * self._panels.width
        return [start[lanes] for lanes in self._columns]

    def floats(self, name: str) -> list[Float]:
        """Its scales, or its offsets."""
        match self._panels.format.scale_type:
            case "float8_e8m0fnu":
                return [(x.resized(I32) << 23).max(_LEAST_E8M0_BITS).as_float() for x in self._field(name)]
            case "float8_e4m3fn":
                halves = [(x.sign_extended(I16) << 7) & _FP8_BITS for x in self._field(name)]
                return [self._k.target.from_float16(x) * _FP8_BIAS for x in halves]
            case dtype:
                return [widened(x, dtype) for x in self._field(name, dtype)]

    def inner_terms(self) -> tuple[list[Float], list[Float]]:
        """The scales and offsets for which `weights` takes the fewest steps. `outer_scales` make up the rest."""
        if self._panels.format.has_offsets:
            return self.floats("scales"), self.floats("offsets")
        return [self._k.vector(1 / self._level_unit)] * len(self._columns), []

    def outer_scales(self) -> list[Float]:
        if self._panels.format.has_offsets:
            return [self._k.vector(1.0)] * len(self._columns)
        return [x * self._level_unit for x in self.floats("scales")]

    def zeros(self) -> list[Int]:
        return [x.resized(I32) for x in self._field("zeros")]

    def multipliers(self, block: Index) -> list[Int]:
        stored = self._field("multipliers", element=block)
        if self._panels.minima_share_bytes:
            return [x.resized(I32) & 0xF for x in stored]
        return [x.sign_extended(I32) for x in stored]

    def minima(self, block: Index) -> list[Int]:
        if self._panels.minima_share_bytes:
            return [x.resized(I32) >> 4 for x in self._field("multipliers", element=block)]
        return [x.resized(I32) for x in self._field("minima", element=block)]

    def codes(self, bundle: Index, step: int) -> list[Int]:
        """Of the step so far past the one that starts a bundle, a code in each byte."""

        def part(plane: Plane) -> list[Int]:
            word, place = divmod(step, plane.steps_per_word)
            words, down = self._field(plane.field, "int32", bundle // plane.steps_per_word + word), place * plane.bits
            down -= plane.shift
            return [(x >> down if down > 0 else x << -down) & (plane.mask << plane.shift) for x in words]

        return [reduce(operator.or_, parts) for parts in zip(*map(part, self._panels.planes), strict=True)]

    def level_bytes(self, levels: IntegerLevels, bundle: Index, step: int) -> list[Int]:
        codes = self.codes(bundle, step)
        return [self._k.target.look_up(levels.table, x) for x in codes] if levels.table else codes

    def weights(self, scales: list[Float], offsets: list[Float], bundle: Index) -> Iterator[list[Float]]:
        """Of each column in the bundle that starts with this step, with the roundings of `Coded.values`."""
        form, is_fp8 = self._panels.format, self._panels.is_fp8
        scales = [x * self._level_unit for x in scales]
        for step in range(self._panels.bundle_steps):
            factors, subtracted = scales, offsets
            if form.block:
                block = (bundle + step) // (form.block // 4)
                factors = times(scales, self.multipliers(block))
                subtracted = times(offsets, self.minima(block)) if offsets else []
            for levels in self._fp8_levels(bundle) if is_fp8 else self._levels(bundle, step):
                products = list(map(operator.mul, factors, levels))
                yield list(map(operator.sub, products, subtracted)) if subtracted else products

    def _levels(self, bundle: Index, step: int) -> Iterator[list[Float]]:
        """Less their zero, for each of the step's columns."""
        k, form = self._k, self._panels.format
        levels, words = np.array(form.codebook, np.float32).view(np.int32).tolist(), self.codes(bundle, step)
        zeros = [x.to_float() for x in self.zeros()] if form.has_zeros else [k.vector(form.zero)] * len(words)
        for shift in range(0, 32, 8):
            codes = [(x >> shift) & 0xFF for x in words]
            found = [k.gather(k.table(levels).cast("float32"), x, None) if levels else x.to_float() for x in codes]
            yield list(map(operator.sub, found, zeros))

    def _fp8_levels(self, step: Index) -> Iterator[list[Float]]:
        """2⁻⁸ times their values, for each of the step's columns."""
        k = self._k
        for pair in range(2):
            stored = self._field("plane8", "float16", element=2 * step + pair)
            # Two vectors of outputs fill a register. A lone one is its own partner.
            words = [x.joined(y) for x, y in zip(stored[::2], stored[1::2] or stored, strict=True)]
            # A product with the bytes (128, 0) extends the low code's sign and shifts it, in one instruction.
            low = [k.target.pair_products(k.bytes([128, 0] * 2 * k.lanes), x) for x in words]
            high = [x.shifted_keeping_sign(1) for x in words]
            for shifted in low, high:
                yield list(map(k.target.from_float16, _halves(x & _FP8_BITS for x in shifted)))[: len(stored)]


def _halves(vectors: Iterable[Int]) -> Iterator[Int]:
    for x in vectors:
        for first in 0, x.k.lanes:
            yield x.shuffled(list(range(first, first + x.k.lanes)))


def times(floats: list[Float], integers: list[Int]) -> list[Float]:
    return [x * n.to_float() for x, n in zip(floats, integers, strict=True)]
