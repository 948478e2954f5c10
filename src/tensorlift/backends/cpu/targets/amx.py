"""Intel's Advanced Matrix Extensions: eight tile registers, each of 16 rows of 16 words.

A product of bfloat16 tiles sums its 16 even and its 16 odd elements apart, and then adds both to the total. That is no
vector unit's order, so bfloat16 takes tiles at every number of rows, and its steps start at multiples of 16.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, ClassVar

import numpy as np

from tensorlift.backends.cpu.control import Builder
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.targets.base import Target
from tensorlift.backends.cpu.targets.units import Decoded, Left, MatrixUnit, Streamed, Sums
from tensorlift.backends.cpu.targets.x86 import Avx512
from tensorlift.backends.cpu.values import I8, VOID, Index, Int, Lanes, Pointer

AMX_FEATURES = frozenset({"amx-tile", "amx-bf16", "amx-int8"})
SIDE = 16
REGISTERS = 8
# The first register of each operand. With 2 × 2 tiles of sums, each product takes one load.
_SUMS, _LEFT, _RIGHT = 0, 4, 6


def _configuration() -> list[int]:
    """Palette 1, with every register at its full size."""
    config = np.zeros(64, np.uint8)
    config[0] = 1
    config[16:48].view(np.uint16)[:REGISTERS] = 4 * SIDE
    config[48:][:REGISTERS] = SIDE
    return config.view(np.int32).tolist()


@dataclass(frozen=True)
class _Configured:
    """The configuration belongs to a thread, on which PyTorch's own kernels may change it. So each call loads ours."""

    def enter(self, k: Builder) -> None:
        k.intrinsic("llvm.x86.ldtilecfg", VOID, k.table(_configuration()).raw)

    def leave(self, k: Builder) -> None:
        k.intrinsic("llvm.x86.tilerelease", VOID)


class TileInstructions:
    """Registers are named by number, and keep their contents only within one function."""

    def __init__(self, k: Builder) -> None:
        self._k = k
        k.setups.add(_Configured())

    def zero(self, register: int) -> None:
        self._k.intrinsic("llvm.x86.tilezero", VOID, I8(register))

    def load(self, register: int, source: Matrix, used_once: bool = False) -> None:
        self._move("tileloaddt164" if used_once else "tileloadd64", register, source)

    def store(self, register: int, target: Matrix) -> None:
        self._move("tilestored64", register, target)

    def multiply(self, dtype: str, total: int, left: int, right: int) -> None:
        name = "tdpbf16ps" if dtype == "bfloat16" else "tdpbsud"
        self._k.intrinsic(f"llvm.x86.{name}", VOID, I8(total), I8(left), I8(right))

    def _move(self, name: str, register: int, memory: Matrix) -> None:
        assert memory.has_contiguous_rows
        stride = self._k.index(4 * memory.stride)
        self._k.intrinsic(f"llvm.x86.{name}", VOID, I8(register), memory.base.raw, stride.raw)


class TileSums(Sums):
    def __init__(self, instructions: Callable[[Builder], Any], k: Builder, unit: MatrixUnit, *shape: int) -> None:
        super().__init__(k, unit, *shape)
        self._tiles = instructions(k)
        self._places = list(product(range(self.height // SIDE), range(self.width // SIDE)))
        for down, across in self._places:
            self._tiles.zero(_SUMS + 2 * down + across)

    def _multiply(self, left: Left, right: Matrix | Decoded, step: Int, steps: int) -> None:
        assert isinstance(left, Matrix) and isinstance(right, Matrix) and steps == SIDE
        for down, across in self._places:
            if not across:
                self._tiles.load(
                    _LEFT + down, left.starting_at(SIDE * down, step), used_once=isinstance(left, Streamed)
                )
            if not down:
                self._tiles.load(_RIGHT + across, right.starting_at(step, SIDE * across))
            self._multiply_loaded(down, across)

    def _multiply_loaded(self, down: int, across: int) -> None:
        self._tiles.multiply(self.unit.dtype, _SUMS + 2 * down + across, _LEFT + down, _RIGHT + across)

    def load(self, source: Matrix) -> None:
        for down, across in self._places:
            self._tiles.load(_SUMS + 2 * down + across, source.starting_at(SIDE * down, SIDE * across))

    def store(self, target: Matrix) -> None:
        for down, across in self._places:
            self._tiles.store(_SUMS + 2 * down + across, target.starting_at(SIDE * down, SIDE * across))

    def results(self) -> Iterator[tuple[Index, Lanes, Any]]:
        dtype = "int32" if self.unit.dtype == "byte" else "float32"
        stored = Matrix(self.k.stack(dtype, self.height * self.width), self.width)
        self.store(stored)
        for row in self.k.range(self.height):
            for lanes in self.k.whole_vectors(self.width):
                yield row, lanes, stored.row(row)[lanes]

    def exercise(self, memory: Pointer, steps: int) -> None:
        self.add(Matrix(memory, SIDE), Matrix(memory, self.width), SIDE)
        for _ in self.k.range(steps // SIDE - 1):
            for down, across in self._places:
                self._multiply_loaded(down, across)


class TargetWithTiles(Target):
    """float32 and float16 stay with the vector unit: tiles would round them to bfloat16."""

    tile_instructions: ClassVar[Callable[[Builder], Any]] = TileInstructions

    def unit(self, dtype: str) -> MatrixUnit:
        if dtype in ("float32", "float16"):
            return super().unit(dtype)
        return MatrixUnit(
            dtype="bfloat16" if dtype == "bfloat16" else "byte",
            height=2 * SIDE,
            width=2 * SIDE,
            accumulator=partial(TileSums, type(self).tile_instructions),
            operations_per_cycle=512 if dtype == "bfloat16" else 1024,
            steps=SIDE,
            rows=SIDE,
            # Both stay in the second-level cache of 2 MB.
            piece_bytes=128 << 10,
            block_bytes=(1 << 20) + (64 << 10),
        )

    @property
    def uncached_output_bytes(self) -> int | None:
        """No gain is measured on Intel."""
        return None


class Amx(TargetWithTiles, Avx512):
    name: ClassVar = "amx"
    needs: ClassVar = Avx512.needs | Avx512.may_use | AMX_FEATURES
    may_use: ClassVar = frozenset()
