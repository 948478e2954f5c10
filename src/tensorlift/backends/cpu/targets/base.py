"""The portable target, whose methods say what each operation means."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

from llvmlite import binding as llvm
from llvmlite import ir

from tensorlift.backends.cpu.targets.sums import ByteSums, ShortSums
from tensorlift.backends.cpu.values import F32, I16, I32, Float, Int, Pointer, retyped

if TYPE_CHECKING:
    from tensorlift.backends.cpu.builder import Kernel


@dataclass(frozen=True)
class Target:
    """Uses only what every CPU of the host's architecture has."""

    name: ClassVar[str] = "generic"
    needs: ClassVar[frozenset[str]] = frozenset()
    may_use: ClassVar[frozenset[str]] = frozenset()
    lanes: ClassVar[int] = 4
    has_fma: ClassVar[bool] = False
    # The accumulators, a tile's width of weights, a broadcast and a product must fit in 16 registers.
    tile_rows: ClassVar[int] = 4
    tile_vectors: ClassVar[int] = 2

    features: frozenset[str] = frozenset()

    @classmethod
    def given(cls, available: frozenset[str]) -> Self:
        return cls(cls.needs | (cls.may_use & available))

    def __str__(self) -> str:
        return "+".join([self.name, *sorted(self.features & self.may_use)])

    @property
    def triple(self) -> str:
        return llvm.get_process_triple()

    @property
    def panel_width(self) -> int:
        return self.lanes * self.tile_vectors

    def panel_width_for(self, outputs: int) -> int:
        """A router's few outputs would otherwise be padded, and all be left to one thread."""
        return self.lanes if 2 * outputs <= self.panel_width else self.panel_width

    @property
    def has_bfloat16_dot(self) -> bool:
        return False

    def operations_per_cycle(self, dtype: str) -> int:
        """Roughly, on weights of this type."""
        packed = {"bfloat16": 1 + self.has_bfloat16_dot, "int8": 2 + 2 * self.has_byte_dot}
        return self.lanes * (4 if self.has_fma else 2) * packed.get(dtype, 1)

    def bfloat16_dot(self, total: Float, left: Int, right: Int) -> Float:
        """total + the dot product of the two bfloat16 pairs in each lane, the upper halves first."""
        total = (left & -65536).as_float().times_plus((right & -65536).as_float(), total)
        return (left << 16).as_float().times_plus((right << 16).as_float(), total)

    def to_bfloat16(self, x: Float) -> Int:
        """Rounds to nearest, with ties to even. A CPU's own instruction may flush subnormal numbers to zero."""
        rounded = (x.bits() + 0x7FFF + ((x.bits() >> 16) & 1)) >> 16
        return x.differs(x).select(0x7FC0, rounded).resized(I16)

    @property
    def integer_tile_rows(self) -> int:
        return 4

    @property
    def has_byte_dot(self) -> bool:
        """One that takes unsigned codes as they are, so that narrow ones may be widened without a new zero."""
        return False

    def byte_sums(self, k: Kernel, starts: list[Pointer], vectors: int, bits: int) -> ByteSums:
        if bits == 4 and not self.has_byte_dot:
            return ShortSums(k, starts, vectors)
        return ByteSums(starts, vectors, self.byte_dot)

    def byte_dot(self, total: Int, codes: Int, x: Int) -> Int:
        """total + the dot product of each lane's four unsigned codes and four signed bytes."""
        return total + self.pair_sums(self.pair_products(codes, x))

    def pair_products(self, codes: Int, x: Int) -> Int:
        """The same for each half of a lane, in 16 bits. The caller rules out an overflow."""
        codes, x = codes.split(I16), x.split(I16)
        return (codes & 0xFF) * (x << 8).shifted_keeping_sign(8) + (codes >> 8) * x.shifted_keeping_sign(8)

    def pair_sums(self, pairs: Int) -> Int:
        """Adds neighbouring 16-bit lanes, in 32 bits."""
        pairs = pairs.split(I32)
        return (pairs << 16).shifted_keeping_sign(16) + pairs.shifted_keeping_sign(16)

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

    def pause(self, k: Kernel) -> None:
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
