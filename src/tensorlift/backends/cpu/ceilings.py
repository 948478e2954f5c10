"""Measures what this machine can do at best, whichever instructions the kernels use, in about 0.1 s a reading."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.targets import Target, host_targets
from tensorlift.backends.cpu.values import CACHE_LINE, Lanes, Pointer, Variable
from tensorlift.backends.protocol import Meter

# Far more than any cache holds.
STREAM_BYTES = 2 << 30
ARITHMETIC_CYCLES = 1 << 27


def bandwidth(threads: int) -> Meter:
    """Bytes per second, with each thread reading one stream, prefetched or not, whichever is faster."""
    data = system.zeroed_memory(STREAM_BYTES).view(np.int64)
    data.reshape(-1, 1 << 20)[:] = np.random.default_rng(0).integers(1 << 62, size=1 << 20)
    target = host_targets()[0]
    return _best([_meter(target, threads, _reader(ahead), data, STREAM_BYTES) for ahead in (False, True)])


def _reader(ahead: bool) -> Callable[..., None]:
    def emit(k: Kernel, memory: Pointer) -> None:
        seen = Variable(k.lane_numbers())
        for line in k.share(STREAM_BYTES // CACHE_LINE):
            start = memory.cast("byte") + line * CACHE_LINE
            if ahead:
                (start + k.target.stream_ahead_bytes).prefetch()
            for offset in range(0, CACHE_LINE // 4, k.lanes):
                seen.value ^= start.cast("int32")[Lanes(offset)]
        k.scratch("int32", k.lanes)[Lanes(0)] = seen.value

    return emit


def arithmetic(threads: int, dtype: str) -> Meter:
    """Operations per second on weights of this type, on the fastest of this CPU's units that can take them."""
    by_kind = {(target.unit(dtype).dtype, target.unit(dtype).height): target for target in host_targets()}
    return _best(list(map(partial(unit_rate, threads=threads, dtype=dtype), by_kind.values())))


def unit_rate(target: Target, threads: int, dtype: str) -> Meter:
    """From one tile whose sums never leave their registers."""
    unit = target.unit(dtype)
    per_step = 2 * unit.height * unit.width * unit.depth_per_step
    steps = ARITHMETIC_CYCLES * unit.operations_per_cycle // per_step // 64 * 64

    def emit(k: Kernel, memory: Pointer) -> None:
        sums = unit.sums(k)
        sums.exercise(memory, steps)
        results = k.scratch("int32" if unit.dtype == "byte" else "float32", unit.height * unit.width)
        sums.store(Matrix(results, unit.width))

    # Ordinary numbers in every type: zeros take less power, which can raise the clock.
    data = system.zeroed_memory(32 << 10).view(np.uint32)
    data[:] = np.random.default_rng(0).integers(1 << 32, size=len(data), dtype=np.uint32) & 0x807F807F | 0x3C003C00
    return _meter(target, threads, emit, data, threads * steps * per_step)


def _best(meters: list[Meter]) -> Meter:
    return lambda: max(meter() for meter in meters)


def _meter(target: Target, threads: int, emit: Callable[..., None], data: np.ndarray, amount: int) -> Meter:
    kernel = Standalone(target, threads, emit)
    kernel.compile(memory=data)

    def measure() -> float:
        started = time.perf_counter()
        kernel(memory=data)
        rate = amount / (time.perf_counter() - started)
        time.sleep(0.01)  # Lets this team park before another needs the cores.
        return rate

    return measure
