"""Measures what this machine can do at best, with the kernels' own instructions and threads."""

import time
from collections.abc import Callable
from functools import reduce

import numpy as np

from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.builder import CACHE_LINE, Kernel
from tensorlift.backends.cpu.kernels.tile import row_type
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import Float, Int, Lanes, Pointer, Variable

# Far more than any cache holds.
STREAM_BYTES = 1 << 30
ARITHMETIC_STEPS = 4_000_000
REPEATS = 8


def bandwidth(target: Target, threads: int) -> float:
    """Bytes per second, with each thread reading one stream, prefetched or not, whichever is faster."""
    data = system.zeroed_memory(STREAM_BYTES).view(np.int64)
    data[:] = np.arange(len(data))

    def reader(ahead: int) -> Callable[[Kernel, Pointer], None]:
        def emit(k: Kernel, memory: Pointer) -> None:
            seen = Variable(k.lane_numbers())
            for line in k.share(STREAM_BYTES // CACHE_LINE):
                start = memory.cast("byte") + line * CACHE_LINE
                if ahead:
                    (start + ahead).prefetch()
                for offset in range(0, CACHE_LINE // 4, k.lanes):
                    seen.value ^= start.cast("int32")[Lanes(offset)]
            k.scratch("int32", k.lanes)[Lanes(0)] = seen.value

        return emit

    return STREAM_BYTES / min(_seconds(target, threads, reader(ahead), data) for ahead in (0, 2048))


def arithmetic(target: Target, threads: int, dtype: str) -> float:
    """Operations per second on weights of this type, from a tile's worth of accumulators that never leave registers."""
    if dtype == "int8":
        return _integer_arithmetic(target, threads)
    chains, paired = target.tile_rows * target.tile_vectors, row_type(target, dtype) == "bfloat16"

    def emit(k: Kernel, memory: Pointer) -> None:
        totals, x = [Variable(memory[Lanes(number)]) for number in range(chains)], memory[Lanes(chains)]
        for _ in k.range(ARITHMETIC_STEPS):
            for total in totals:
                total.value = (
                    target.bfloat16_dot(total.value, x.bits(), x.bits()) if paired else total.value.times_plus(x, x)
                )
        k.scratch("float32", k.lanes)[Lanes(0)] = reduce(Float.__add__, (total.value for total in totals))

    operations = threads * ARITHMETIC_STEPS * chains * target.lanes * (4 if paired else 2)
    return operations / _seconds(target, threads, emit, np.full(chains + target.lanes, 0.5, np.float32))


def _integer_arithmetic(target: Target, threads: int) -> float:
    """The operands come from the first-level cache, or LLVM would multiply them only once."""
    height, vectors, lanes = target.integer_tile_rows, target.tile_vectors, target.lanes

    def emit(k: Kernel, memory: Pointer) -> None:
        sums = target.byte_sums(k, height, vectors, 8)
        for step in k.range(ARITHMETIC_STEPS // 2):
            words = memory.cast("int32") + (step & 1) * lanes
            codes = [[words[Lanes((2 * vector + n) * lanes)] for n in range(2)] for vector in range(vectors)]
            sums.add(codes, [words + 2 * row for row in range(height)])
        totals = sums.results([memory.cast("int32")[0]] * height)
        k.scratch("int32", lanes)[Lanes(0)] = reduce(Int.__xor__, (total for row in totals for total in row))

    operations = threads * ARITHMETIC_STEPS * height * vectors * lanes * 8
    return operations / _seconds(target, threads, emit, system.zeroed_memory(4096))


def _seconds(target: Target, threads: int, emit: Callable[[Kernel, Pointer], None], data: np.ndarray) -> float:
    kernel = Standalone(target, threads, emit, [True])

    def once() -> float:
        started = time.perf_counter()
        kernel(data)
        return time.perf_counter() - started

    return min(once() for _ in range(REPEATS))
