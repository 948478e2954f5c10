"""The portable target, whose methods say what each operation means."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Self

from llvmlite import binding as llvm
from llvmlite import ir

from tensorlift.backends.cpu.values import I16, I32, Float, Int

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

    @property
    def has_bfloat16_dot(self) -> bool:
        return False

    def bfloat16_dot(self, total: Float, left: Int, right: Int) -> Float:
        """total + the dot product of the two bfloat16 pairs in each lane, the upper halves first."""
        total = (left & -65536).as_float().times_plus((right & -65536).as_float(), total)
        return (left << 16).as_float().times_plus((right << 16).as_float(), total)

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
