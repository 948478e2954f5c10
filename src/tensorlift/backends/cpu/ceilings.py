"""Measures what this machine can do at best, with the kernels' own instructions and threads."""

import time
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.tile import row_type, stream
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import CACHE_LINE, Float, Int, Lanes, Pointer, Variable

# Far more than any cache holds.
STREAM_BYTES = 2 << 30
ARITHMETIC_STEPS = 16_000_000

# Each call measures a rate afresh, in about a tenth of a second.
Meter = Callable[[], float]


def bandwidth(target: Target, threads: int) -> Meter:
    """Bytes per second, with each thread reading one stream, prefetched or not, whichever is faster."""
    data = system.zeroed_memory(STREAM_BYTES).view(np.int64)
    data.reshape(-1, 1 << 20)[:] = np.random.default_rng(0).integers(1 << 62, size=1 << 20)
    meters = [_meter(target, threads, partial(_read, ahead), data, STREAM_BYTES) for ahead in (False, True)]
    return lambda: max(meter() for meter in meters)


def _read(ahead: bool, k: Kernel, memory: Pointer) -> None:
    seen = Variable(k.lane_numbers())
    for line in k.share(STREAM_BYTES // CACHE_LINE):
        start = memory.cast("byte") + line * CACHE_LINE
        if ahead:
            stream(start, CACHE_LINE)
        for offset in range(0, CACHE_LINE // 4, k.lanes):
            seen.value ^= start.cast("int32")[Lanes(offset)]
    k.scratch("int32", k.lanes)[Lanes(0)] = seen.value


def arithmetic(target: Target, threads: int, dtype: str) -> Meter:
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
    return _meter(target, threads, emit, np.full(chains + target.lanes, 0.5, np.float32), operations)


def _integer_arithmetic(target: Target, threads: int) -> Meter:
    """The operands come from the first-level cache, or LLVM would multiply them only once."""
    height, vectors, lanes = target.integer_tile_rows, target.tile_vectors, target.lanes

    def emit(k: Kernel, memory: Pointer) -> None:
        sums = target.byte_sums(k, [memory.cast("int32")] * height, vectors, 8)
        for step in k.range(ARITHMETIC_STEPS // 2):
            words = memory.cast("int32") + (step & 1) * lanes
            codes = [[words[Lanes((2 * vector + n) * lanes)] for n in range(2)] for vector in range(vectors)]
            sums.add(codes, [words + 2 * row for row in range(height)])
        k.scratch("int32", lanes)[Lanes(0)] = reduce(Int.__xor__, (total for row in sums.results() for total in row))

    operations = threads * ARITHMETIC_STEPS * height * vectors * lanes * 8
    return _meter(target, threads, emit, system.zeroed_memory(4096), operations)


def _meter(target: Target, threads: int, emit: Callable[..., None], data: np.ndarray, amount: int) -> Meter:
    kernel = Standalone(target, threads, emit, [True])

    def measure() -> float:
        started = time.perf_counter()
        kernel(data)
        rate = amount / (time.perf_counter() - started)
        time.sleep(0.01)  # Lets this team park before another needs the cores.
        return rate

    return measure
