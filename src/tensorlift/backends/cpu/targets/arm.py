"""64-bit Arm with NEON, and with its dot-product and 8-bit matrix instructions where present."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, ClassVar

from tensorlift.backends.cpu.targets.base import TargetWithHalves
from tensorlift.backends.cpu.targets.sums import BIAS, ByteSums
from tensorlift.backends.cpu.values import I8, Int, Pointer

if TYPE_CHECKING:
    from tensorlift.backends.cpu.builder import Kernel


class Neon(TargetWithHalves):
    name: ClassVar = "neon"
    needs: ClassVar = frozenset({"neon"})
    may_use: ClassVar = frozenset({"dotprod", "i8mm"})
    has_fma: ClassVar = True
    # 24 accumulators, 4 vectors of weights and the rows' values, of 32 registers.
    tile_rows: ClassVar = 6
    tile_vectors: ClassVar = 4

    def byte_sums(self, k: Kernel, starts: list[Pointer], vectors: int, bits: int) -> ByteSums:
        if "i8mm" in self.features and len(starts) > 1:
            return _MatrixSums(starts, vectors)
        if "dotprod" in self.features:
            return _DotSums(starts, vectors, bits)
        return super().byte_sums(k, starts, vectors, bits)


def _multiply(instruction: str, total: Int, left: Int, right: Int) -> Int:
    operands = total.raw, left.split(I8).raw, right.split(I8).raw
    return Int(total.k, total.k.intrinsic(f"llvm.aarch64.neon.{instruction}.v4i32.v16i8", total.raw.type, *operands))


class _DotSums(ByteSums):
    """The instruction takes two signed operands, so the codes lose their zero and need no correction."""

    def __init__(self, starts: list[Pointer], vectors: int, bits: int) -> None:
        zero = -(1 << bits - 1)
        super().__init__(starts, vectors, lambda total, codes, x: _multiply("sdot", total, codes.split(I8) + zero, x))

    def _first(self, start: Pointer) -> Int:
        return start.k.lane_numbers() * 0 + BIAS


class _MatrixSums(ByteSums):
    """A register holds two outputs times two rows, and takes two steps at once. A last odd row is its own partner."""

    def __init__(self, starts: list[Pointer], vectors: int) -> None:
        super().__init__(starts[::2], 2 * vectors, partial(_multiply, "usmmla"))
        self._starts = starts

    def add(self, codes: list[list[Int]], rows: list[Pointer]) -> None:
        for step in range(0, len(codes[0]), 2):
            outputs = [x[step].shuffled([n, 4 + n, n + 1, 5 + n], x[step + 1]) for x in codes for n in (0, 2)]
            for pair, totals in enumerate(self._totals):
                upper, lower = (rows[min(2 * pair + n, len(rows) - 1)] + step for n in (0, 1))
                x = upper.cast("int64")[0].splat(2).shuffled([0, 2], lower.cast("int64")[0].splat(2))
                for total, output in zip(totals, outputs, strict=True):
                    total.value = self._dot(total.value, output, x)

    def results(self) -> list[list[Int]]:
        def of_row(row: int) -> list[Int]:
            totals, lanes = [total.value for total in self._totals[row // 2]], list(range(row % 2, 8, 2))
            return [left.shuffled(lanes, right) for left, right in zip(totals[::2], totals[1::2], strict=True)]

        return [[total + start[0] for total in of_row(row)] for row, start in enumerate(self._starts)]

    def _first(self, start: Pointer) -> Int:
        return start.k.lane_numbers() * 0
