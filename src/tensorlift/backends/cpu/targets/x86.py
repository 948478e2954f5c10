"""x86-64 with 256-bit and 512-bit vectors."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

from llvmlite import ir

from tensorlift.backends.cpu.targets.base import TargetWithHalves
from tensorlift.backends.cpu.targets.units import MatrixUnit
from tensorlift.backends.cpu.values import I8, I16, I32, Float, Int


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


class Avx2(TargetWithHalves):
    name: ClassVar = "avx2"
    needs: ClassVar = frozenset({"avx2", "fma", "f16c"})
    may_use: ClassVar = frozenset({"avxvnni"})
    lanes: ClassVar = 8
    has_fma: ClassVar = True
    vector_constraint: ClassVar[str | None] = "v"
    # 12 accumulators hide the latency of two FMA units, and leave 4 registers for weights and a broadcast.
    tile_rows: ClassVar = 6
    tile_vectors: ClassVar = 2
    # Zen 3 decodes 5 to 9% faster with this than with 8 KB.
    stream_ahead_bytes: ClassVar = 1536
    # With this, it gains up to 6% more in int8 and 3% in bf16, and would lose 2 to 6% in int4.
    light_stream_ahead_bytes: ClassVar = 1024

    def vector_unit(self, dtype: str) -> MatrixUnit:
        return replace(super().vector_unit(dtype), prefetches_rows=True)

    def pair_products(self, codes: Int, x: Int) -> Int:
        operands, shorts = (codes.split(I8).raw, x.split(I8).raw), x.split(I16).raw.type
        return Int(x.k, x.k.intrinsic(self._for_width("avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512"), shorts, *operands))

    def pair_sums(self, pairs: Int, factors: Int) -> Int:
        name = self._for_width("avx2.pmadd.wd", "avx512.pmaddw.d.512")
        return Int(pairs.k, pairs.k.intrinsic(name, pairs.split(I32).raw.type, pairs.raw, factors.raw))

    @property
    def has_byte_dot(self) -> bool:
        return bool(self.features & {"avxvnni", "avx512vnni"})

    def byte_dot(self, total: Int, codes: Int, x: Int) -> Int:
        if not self.has_byte_dot:
            return super().byte_dot(total, codes, x)
        name = self._for_width("avx512.vpdpbusd.256", "avx512.vpdpbusd.512")
        total = Int(x.k, x.k.intrinsic(name, total.raw.type, total.raw, codes.split(I8).raw, x.split(I8).raw))
        # Keeps the products in the order written. LLVM would finish one sum at a time, and spill the factors.
        return total.opaque(anew=True)

    def look_up(self, table: Sequence[int], codes: Int) -> Int:
        k, name = codes.k, self._for_width("avx2.pshuf.b", "avx512.pshuf.b.512")
        entries = k.bytes([*table, *[0] * (16 - len(table))] * (self.lanes // 4)).raw
        return Int(k, k.intrinsic(name, entries.type, entries, codes.split(I8).raw)).split(I32)

    def _for_width(self, narrow: str, wide: str) -> str:
        return f"llvm.x86.{wide if self.lanes == 16 else narrow}"


class Avx512(Avx2):
    name: ClassVar = "avx512"
    needs: ClassVar = Avx2.needs | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}
    may_use: ClassVar = frozenset({"avx512bf16", "avx512vnni"})
    lanes: ClassVar = 16
    # 24 accumulators of 32 registers. Wider panels would be too few to go round a large team.
    tile_rows: ClassVar = 12
    integer_tile_rows: ClassVar = 12
    stream_ahead_bytes: ClassVar = 8192
    light_stream_ahead_bytes: ClassVar = 8192

    def unit(self, dtype: str) -> MatrixUnit:
        """So tall a tile can take its weights from the second-level cache, and longer pieces save on its sums."""
        return replace(self.vector_unit(dtype), piece_bytes=48 << 10, block_bytes=512 << 10)

    def block_unit(self, dtype: str) -> MatrixUnit:
        """Half as tall, which leaves a register for each sum's total."""
        unit = self.vector_unit(dtype)
        return replace(unit, height=unit.height // 2, spare_registers=unit.height)

    @property
    def uncached_output_bytes(self) -> int | None:
        """The gain is measured only on AMD, whose CPUs alone get this feature by default."""
        return 5 << 20 if "avx512bf16" in self.features else None

    @property
    def has_bfloat16_dot(self) -> bool:
        return "avx512bf16" in self.features

    def to_bfloat16(self, x: Float) -> Int:
        if "avx512bf16" not in self.features or not x.is_vector:
            return super().to_bfloat16(x)
        halves = x.k.intrinsic("llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(_BFloat(), self.lanes), x.raw)
        return Int(x.k, x.k.ir.bitcast(halves, ir.VectorType(I16, self.lanes)))

    def bfloat16_dot(self, total: Float, left: Float, right: Float) -> Float:
        k, pairs = total.k, ir.VectorType(_BFloat(), 2 * self.lanes)
        operands = (k.ir.bitcast(x.raw, pairs) for x in (left, right))
        return Float(k, k.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", total.raw.type, total.raw, *operands))
