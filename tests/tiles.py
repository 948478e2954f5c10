"""Targets with AMX's matrix unit, for CPUs that lack it. Nothing here needs torch."""

import ctypes
import os
from functools import cache, partial

from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.targets import Avx2, Avx512, Target
from tensorlift.backends.cpu.targets.amx import AMX_FEATURES, REGISTERS, SIDE, TargetWithTiles
from tensorlift.backends.cpu.values import Lanes, Variable

# A shared library that emulates each tile instruction which traps, and counts them in `amx_counts`.
EMULATOR = os.environ.get("AMX_EMULATOR")


class PortableInstructions:
    """What each tile instruction does, to the bit, in ordinary vector code."""

    def __init__(self, k):
        self._k, self._memory = k, k.stack("int32", REGISTERS * SIDE * SIDE)

    def _register(self, number):
        return self._memory + number * SIDE * SIDE

    def zero(self, register):
        for lanes in self._k.vectors(SIDE * SIDE):
            self._register(register)[lanes] = 0

    def load(self, register, source, used_once=False):
        self._copy(Matrix(self._register(register), SIDE), source)

    def store(self, register, target):
        self._copy(target, Matrix(self._register(register), SIDE))

    def _copy(self, target, source):
        assert target.has_contiguous_rows and source.has_contiguous_rows
        operands = target.base.cast("int32"), target.stride, source.base.cast("int32"), source.stride
        self._k.call(("copy_tile",), _copy, *operands)

    def multiply(self, dtype, *registers):
        row_times_tile = _bfloat16_row if dtype == "bfloat16" else _byte_row
        self._k.call((f"multiply_{dtype}_tiles",), partial(_multiply, row_times_tile), *map(self._register, registers))


def _copy(k, target, target_stride, source, source_stride):
    for row in k.range(SIDE):
        for lanes in k.whole_vectors(SIDE):
            (target + row * target_stride)[lanes] = (source + row * source_stride)[lanes]


def _multiply(row_times_tile, k, total, left, right):
    for row in k.range(0, SIDE * SIDE, SIDE):
        for column in k.range(0, SIDE, k.lanes):
            row_times_tile(k, total + (row + column), left + row, Matrix(right + column, SIDE))


def _flushed(x):
    return (abs(x) < 2.0**-126).select(x.k.vector(0.0).with_sign_of(x), x)


def _bfloat16_row(k, total, left, right):
    even, odd = Variable(k.vector(0.0)), Variable(k.vector(0.0))
    for step in k.range(SIDE):
        words = left[step].splat(), right.row(step)[Lanes(0)]
        for partial_sum, bits in (even, [x << 16 for x in words]), (odd, [x & -65536 for x in words]):
            x, weight = (_flushed(value.as_float()) for value in bits)
            partial_sum.value = _flushed(x.fma(weight, partial_sum.value))
    before = _flushed(total[Lanes(0)].as_float())
    total[Lanes(0)] = _flushed(before + _flushed(even.value + odd.value)).bits()


def _byte_row(k, total, left, right):
    running = Variable(total[Lanes(0)])
    for step in k.range(SIDE):
        for byte in range(4):
            x = (left[step] << (24 - 8 * byte)).shifted_keeping_sign(24)
            running.value += ((right.row(step)[Lanes(0)] >> (8 * byte)) & 0xFF) * x
    total[Lanes(0)] = running.value


@cache
def _with_tiles(kind, name, **attributes):
    return type(f"Tiled{kind.__name__}", (TargetWithTiles, kind), {"name": f"{name}-{kind.name}", **attributes})


def portable_amx(target):
    return _with_tiles(type(target), "portable-amx", tile_instructions=PortableInstructions)(target.features)


def emulated_amx(features):
    """The real tile instructions beside the host's own vectors. No permission is asked, since they all trap."""
    host = next(kind.given(features) for kind in (Avx512, Avx2, Target) if kind.needs <= features)
    return _with_tiles(type(host), "emulated-amx")(host.features | AMX_FEATURES)


def install_emulator():
    """After anything else that handles SIGILL. Returns its counts of configurations, loads, stores and products."""
    library = ctypes.CDLL(EMULATOR)
    library.amx_trap_install()
    return (ctypes.c_uint64 * 4).in_dll(library, "amx_counts")
