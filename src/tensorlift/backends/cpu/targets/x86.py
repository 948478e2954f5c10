"""x86-64 with 256-bit and 512-bit vectors."""

from typing import ClassVar

from llvmlite import ir

from tensorlift.backends.cpu.targets.base import Target
from tensorlift.backends.cpu.values import F32, I16, Float, Int, retyped


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


class Avx2(Target):
    name: ClassVar = "avx2"
    needs: ClassVar = frozenset({"avx2", "fma", "f16c"})
    lanes: ClassVar = 8
    has_fma: ClassVar = True
    # 12 accumulators hide the latency of two FMA units, and leave 4 registers for weights and a broadcast.
    tile_rows: ClassVar = 6
    tile_vectors: ClassVar = 2

    def from_float16(self, bits: Int) -> Float:
        halves = bits.k.ir.bitcast(bits.raw, retyped(bits.raw.type, ir.HalfType()))
        return Float(bits.k, bits.k.ir.fpext(halves, retyped(halves.type, F32)))

    def to_float16(self, x: Float) -> Int:
        halves = x.k.ir.fptrunc(x.raw, retyped(x.raw.type, ir.HalfType()))
        return Int(x.k, x.k.ir.bitcast(halves, retyped(halves.type, I16)))


class Avx512(Avx2):
    name: ClassVar = "avx512"
    needs: ClassVar = Avx2.needs | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    may_use: ClassVar = frozenset({"avx512bf16"})
    lanes: ClassVar = 16
    # 24 accumulators, 4 vectors of weights and a broadcast, of 32 registers.
    tile_vectors: ClassVar = 4

    @property
    def has_bfloat16_dot(self) -> bool:
        return "avx512bf16" in self.features

    def bfloat16_dot(self, total: Float, left: Int, right: Int) -> Float:
        k, pairs = total.k, ir.VectorType(_BFloat(), 2 * self.lanes)
        operands = (k.ir.bitcast(x.splat().raw, pairs) for x in (left, right))
        return Float(k, k.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", total.raw.type, total.raw, *operands))
