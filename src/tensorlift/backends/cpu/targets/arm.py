"""64-bit Arm with NEON, and with its dot-product and 8-bit matrix instructions where present."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import ClassVar

from tensorlift.backends.cpu.control import Builder
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.targets.base import TargetWithHalves
from tensorlift.backends.cpu.targets.units import Decoded, IntegerSums, Left, MatrixUnit, Sums
from tensorlift.backends.cpu.values import I8, I32, Index, Int, Lanes, Pointer


class Neon(TargetWithHalves):
    name: ClassVar = "neon"
    needs: ClassVar = frozenset({"neon"})
    # With `lse`, each of the team's atomic operations is one instruction, and no loop that contention makes fail.
    may_use: ClassVar = frozenset({"dotprod", "i8mm", "lse"})
    has_fma: ClassVar = True
    # 24 accumulators, 4 vectors of weights and the rows' values, of 32 registers.
    tile_rows: ClassVar = 6
    tile_vectors: ClassVar = 4

    @property
    def has_dot(self) -> bool:
        return "dotprod" in self.features

    @property
    def has_matrices(self) -> bool:
        return "i8mm" in self.features

    def integer_unit(self, bits: int) -> MatrixUnit:
        unit = super().integer_unit(bits)
        if not self.has_dot:
            return unit

        def accumulator(k: Builder, unit: MatrixUnit, height: int, width: int) -> Sums:
            if self.has_matrices and height > 1:
                return _MatrixSums(partial(self.multiply_bytes, "usmmla"), k, unit, height, width)
            # Narrow codes mean the same as signed bytes.
            kind = _CentredSums if bits == 8 else IntegerSums
            return kind(partial(self.multiply_bytes, "sdot"), k, unit, height, width)

        rate = 128 if self.has_matrices else 64
        return replace(unit, accumulator=accumulator, operations_per_cycle=rate, adds_pairs=False, short_steps=None)

    def look_up(self, table: Sequence[int], codes: Int) -> Int:
        k, entries = codes.k, codes.k.bytes([*table, *[0] * (16 - len(table))]).raw
        found = k.intrinsic("llvm.aarch64.neon.tbl1.v16i8", entries.type, entries, codes.split(I8).raw)
        return Int(k, found).split(I32)

    @staticmethod
    def multiply_bytes(instruction: str, total: Int, left: Int, right: Int) -> Int:
        name, operands = f"llvm.aarch64.neon.{instruction}.v4i32.v16i8", (left.split(I8).raw, right.split(I8).raw)
        return Int(total.k, total.k.intrinsic(name, total.raw.type, total.raw, *operands))


class _CentredSums(IntegerSums):
    """The instruction takes two signed operands, so 8-bit codes lose their zero and need no correction."""

    def _vectors(self, right: Matrix | Decoded, step: Int, steps: int) -> Iterator[list[Int]]:
        for vectors in super()._vectors(right, step, steps):
            yield [codes.split(I8) - 128 for codes in vectors]

    def start_from(self, words: list[Int]) -> None:
        pass


class _MatrixSums(IntegerSums):
    """A register holds two outputs times two rows, and takes two steps at once. A last odd row is its own partner.

    So the registers of a pair of rows are two for each vector of columns: of its first two outputs, and of its last.
    """

    def __init__(self, dot: partial[Int], k: Builder, unit: MatrixUnit, height: int, width: int) -> None:
        super().__init__(dot, k, unit, height + height % 2, width)
        self._pairs = [(row, min(row + 1, height - 1)) for row in range(0, height, 2)]
        self.height = height

    def start_from(self, words: list[Int]) -> None:
        for top, bottom in self._pairs:
            for total in (*self._totals[top], *self._totals[top + 1]):
                total.value = words[top].splat().shuffled([0, 4, 0, 4], words[bottom].splat())

    def _multiply(self, left: Left, right: Matrix | Decoded, step: Int, steps: int) -> None:
        vectors = list(self._vectors(right, step, steps))
        for offset in range(0, steps, 2):
            both_steps = list(zip(vectors[offset], vectors[offset + 1], strict=True))
            for top, bottom in self._pairs:
                upper, lower = (left.at(row, step + offset).cast("int64")[0].splat(2) for row in (top, bottom))
                x = upper.shuffled([0, 2], lower)
                for half, lanes in enumerate([[0, 4, 1, 5], [2, 6, 3, 7]]):
                    for total, (first, second) in zip(self._totals[top + half], both_steps, strict=True):
                        total.value = self._dot(total.value, first.shuffled(lanes, second), x)

    def exercise(self, memory: Pointer, steps: int) -> None:
        super().exercise(memory, steps // 2)

    def results(self) -> Iterator[tuple[Index, Lanes, Int]]:
        for row in range(self.height):
            top, lanes_of_row = row - row % 2, list(range(row % 2, 8, 2))
            for lanes, first, last in zip(self._columns, self._totals[top], self._totals[top + 1], strict=True):
                yield row, lanes, first.value.shuffled(lanes_of_row, last.value)
