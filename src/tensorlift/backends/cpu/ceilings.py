"""Measures what this machine can do at best, with the kernels' own instructions and threads."""

import time
from collections.abc import Callable
from functools import reduce

import numpy as np

from tensorlift.backends.cpu import jit, system
from tensorlift.backends.cpu.builder import CACHE_LINE, Kernel, Module
from tensorlift.backends.cpu.dispatch import add_team_functions
from tensorlift.backends.cpu.kernels.tile import row_type
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.team import TEAM_FUNCTIONS, NativeCall, Team, call_table
from tensorlift.backends.cpu.values import Float, Lanes, Pointer, Variable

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


def _seconds(target: Target, threads: int, emit: Callable[[Kernel, Pointer], None], data: np.ndarray) -> float:
    module = Module(target)
    name = module.kernel("ceiling", emit, [True])
    add_team_functions(module)
    library = jit.Library(jit.object_code(str(module.ir), target), [name, *TEAM_FUNCTIONS])
    team, arguments = Team(library, threads, module.scratch_bytes), np.array([data.ctypes.data], np.int64)
    calls = call_table([NativeCall(library[name], arguments.ctypes.data, False)])

    def once() -> float:
        started = time.perf_counter()
        team.run(calls)
        return time.perf_counter() - started

    return min(once() for _ in range(REPEATS))
