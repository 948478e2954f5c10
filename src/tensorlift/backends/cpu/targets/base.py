"""The portable target, whose methods say what each operation means."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, Self

from llvmlite import binding as llvm
from llvmlite import ir

from tensorlift.backends.cpu.control import Builder
from tensorlift.backends.cpu.targets.units import IntegerSums, MatrixUnit, ShortSums, VectorSums
from tensorlift.backends.cpu.values import F32, I8, I16, I32, Float, Int, retyped
from tensorlift.plan.statics import FloatType
from tensorlift.weights.packing import Panels
from tensorlift.weights.quantised import QuantisedPanels, blocks_per_group

# For how many steps products with codes of so many bits add up in 16 bits. 4-bit ones lose their zero on the way:
# 32 · 8 · 127 < 2¹⁵. 6-bit ones meet pairs whose sum fits a byte: 4 · 63 · 128 < 2¹⁵.
_SHORT_STEPS = {4: 16, 6: 4}


@dataclass(frozen=True)
class Target:
    """Uses only what every CPU of the host's architecture has."""

    name: ClassVar[str] = "generic"
    needs: ClassVar[frozenset[str]] = frozenset()
    may_use: ClassVar[frozenset[str]] = frozenset()
    lanes: ClassVar[int] = 4
    has_fma: ClassVar[bool] = False
    vector_constraint: ClassVar[str | None] = None  # what inline assembly calls a vector register
    # The accumulators, a tile's width of weights, a broadcast and a product must fit in 16 registers.
    tile_rows: ClassVar[int] = 4
    tile_vectors: ClassVar[int] = 2
    # Without a byte dot product, products need registers of their own before they are added.
    integer_tile_rows: ClassVar[int] = 4
    # How far ahead weights are prefetched: enough to cover the latency of memory at full bandwidth.
    stream_ahead_bytes: ClassVar[int] = 8192
    # The same for tiles with little to do for each byte: one row times an int8 panel, or a pair of 16-bit ones.
    light_stream_ahead_bytes: ClassVar[int] = 8192

    features: frozenset[str] = frozenset()

    @classmethod
    def given(cls, available: frozenset[str]) -> Self:
        return cls(cls.needs | (cls.may_use & available))

    def __str__(self) -> str:
        return "+".join([self.name, *sorted(self.features & self.may_use)])

    @property
    def triple(self) -> str:
        """On Windows, its calling convention in an ELF object: LLVM loads COFF only if sections land in order."""
        triple = llvm.get_process_triple()
        return f"{triple}-elf" if "windows" in triple else triple

    def unit(self, dtype: str) -> MatrixUnit:
        """The unit for weights of a floating type, or of "int4", "int6" or "int8"."""
        return self.vector_unit(dtype)

    def vector_unit(self, dtype: str) -> MatrixUnit:
        if dtype.startswith("int"):
            return self.integer_unit(int(dtype.removeprefix("int")))
        shape, rate = (self.tile_rows, self.lanes * self.tile_vectors), self.lanes * (4 if self.has_fma else 2)
        if dtype == "bfloat16" and self.has_bfloat16_dot:
            return MatrixUnit("bfloat16", *shape, partial(VectorSums, self.bfloat16_dot), 2 * rate)
        return MatrixUnit("float32", *shape, partial(VectorSums, lambda total, w, x: x.fma(w, total)), rate)

    def block_unit(self, dtype: str) -> MatrixUnit:
        """The vector unit for integer sums that are scaled and added to float32 totals every few steps."""
        return self.vector_unit(dtype)

    def integer_unit(self, bits: int) -> MatrixUnit:
        width, rate = self.lanes * self.tile_vectors, self.lanes * 8
        if self.has_byte_dot:
            return MatrixUnit("byte", self.tile_rows, width, partial(IntegerSums, self.byte_dot), 2 * rate)
        height = self.integer_tile_rows
        if steps := _SHORT_STEPS.get(bits):
            return MatrixUnit("byte", height, width, ShortSums, rate * 3 // 2, adds_pairs=True, short_steps=steps)
        return MatrixUnit("byte", height, width, partial(IntegerSums, self.byte_dot), rate, adds_pairs=True)

    def panels(self, dtype: FloatType, depth: int) -> Panels:
        """The packed form that this target's unit reads."""
        unit = self.unit(dtype)
        return Panels(dtype, unit.width, depth, unit.steps)

    def quantised_panels(self, bits: int, depth: int, wide_groups: bool = False) -> QuantisedPanels:
        blocks = blocks_per_group(depth, bits, self.integer_unit(bits).adds_pairs, wide_groups)
        return QuantisedPanels(bits, self.unit(f"int{bits}").width, depth, blocks)

    @property
    def uncached_output_bytes(self) -> int | None:
        """From this much output for each thread on, a matmul stores it past the caches. None for never."""
        return None

    @property
    def has_bfloat16_dot(self) -> bool:
        return False

    def bfloat16_dot(self, total: Float, left: Float, right: Float) -> Float:
        """total + the dot product of the two bfloat16 pairs in each lane, the upper halves first."""
        total = (left.bits() & -65536).as_float().fma((right.bits() & -65536).as_float(), total)
        return (left.bits() << 16).as_float().fma((right.bits() << 16).as_float(), total)

    def to_bfloat16(self, x: Float) -> Int:
        """Rounds to nearest, with ties to even. A CPU's own instruction may flush subnormal numbers to zero."""
        rounded = (x.bits() + 0x7FFF + ((x.bits() >> 16) & 1)) >> 16
        return x.differs(x).select(0x7FC0, rounded).resized(I16)

    @property
    def has_byte_dot(self) -> bool:
        return False

    def byte_dot(self, total: Int, codes: Int, x: Int) -> Int:
        """total + the dot product of each lane's four unsigned codes and four signed bytes."""
        pairs = self.pair_products(codes, x)
        return (total + self.pair_sums(pairs, pairs * 0 + 1)).opaque()

    def pair_products(self, codes: Int, x: Int) -> Int:
        """The same for each half of a lane, in 16 bits. The caller rules out an overflow."""
        codes, x = codes.split(I16), x.split(I16)
        return (codes & 0xFF) * (x << 8).shifted_keeping_sign(8) + (codes >> 8) * x.shifted_keeping_sign(8)

    def pair_sums(self, pairs: Int, factors: Int) -> Int:
        """Multiplies 16-bit lanes, and adds the products of neighbours in 32 bits."""
        low, high = ([(x.split(I32) << n).shifted_keeping_sign(16) for x in (pairs, factors)] for n in (16, 0))
        return low[0] * low[1] + high[0] * high[1]

    def look_up(self, table: Sequence[int], codes: Int) -> Int:
        """Each byte's entry in a table of at most 16 bytes."""
        places = codes.split(I8)
        found = places * 0
        for place, entry in enumerate(table):
            found = places.equals(place).select(entry, found)
        return found.split(I32)

    def from_float16(self, bits: Int) -> Float:
        bits = bits.resized(I32)
        shifted = (bits & 0x7FFF) << 13
        # Scaling corrects the exponent's bias, and normalises subnormal numbers.
        magnitude = (shifted >= 0x7C00 << 13).select(shifted | 0x7F800000, (shifted.as_float() * 2.0**112).bits())
        return (magnitude | ((bits & 0x8000) << 16)).as_float()

    def to_float16(self, x: Float) -> Int:
        """Rounds to nearest, with ties to even."""
        magnitude = abs(x).bits()
        normal = (magnitude - (112 << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13
        # Beside 0.5, a float32's last bit is worth as much as a subnormal float16's.
        subnormal = (abs(x) + 0.5).bits() - 0x3F000000
        finite = (abs(x) < 2.0**-14).select(subnormal, normal.min(0x7C00))
        return (x.differs(x).select(0x7E00, finite) | ((x.bits() >> 16) & 0x8000)).resized(I16)

    def pause(self, k: Builder) -> None:
        """Tells the CPU that this thread is spinning."""
        if self.triple.startswith("x86_64"):
            k.intrinsic("llvm.x86.sse2.pause", ir.VoidType())
        elif self.triple.startswith(("aarch64", "arm64")):
            k.intrinsic("llvm.aarch64.isb", ir.VoidType(), I32(15))


class TargetWithHalves(Target):
    """A CPU that converts float16 itself."""

    def from_float16(self, bits: Int) -> Float:
        halves = bits.k.ir.bitcast(bits.raw, retyped(bits.raw.type, ir.HalfType()))
        return Float(bits.k, bits.k.ir.fpext(halves, retyped(halves.type, F32)))

    def to_float16(self, x: Float) -> Int:
        halves = x.k.ir.fptrunc(x.raw, retyped(x.raw.type, ir.HalfType()))
        return Int(x.k, x.k.ir.bitcast(halves, retyped(halves.type, I16)))
