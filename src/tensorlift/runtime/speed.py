"""Times prefill and decode, and counts the least time that they could take on this machine."""

import time
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import numpy as np

from tensorlift.runtime.engine import Engine, Work
from tensorlift.runtime.sequence import Sequence


class Limits(NamedTuple):
    bytes_per_second: float
    operations_per_second: dict[str, float]

    @staticmethod
    def median(readings: list["Limits"]) -> "Limits":
        dtypes = readings[0].operations_per_second
        rates = {dtype: median(x.operations_per_second[dtype] for x in readings) for dtype in dtypes}
        return Limits(median(x.bytes_per_second for x in readings), rates)

    def __str__(self) -> str:
        rates = (f"{rate / 1e9:.0f} Gop/s in {dtype}" for dtype, rate in self.operations_per_second.items())
        return ", ".join([f"{self.bytes_per_second / 1e9:.1f} GB/s", *rates])

    def least_seconds(self, engine: Engine, phase: str, depth: int, tokens: int) -> dict[str, float]:
        """By kernel. Prefill is bound by arithmetic, and decode by reading the weights and state once per token."""
        floors: dict[str, float] = defaultdict(float)
        for call in engine.image.calls:
            cost = call.cost
            keys = int(np.minimum(np.arange(depth, depth + tokens) + 1, cost.reach or depth + tokens).sum())
            if phase == "decode":
                floors[call.kernel] += (cost.bytes * tokens + cost.bytes_per_key * keys) / self.bytes_per_second
            elif cost.operations or cost.operations_per_key:
                rows = 1 if call.space == "wanted" else tokens
                operations = cost.operations * rows + cost.operations_per_key * keys
                floors[call.kernel] += operations / self.operations_per_second[cost.dtype]
        return floors


class Gauge:
    """A shared machine's limits change from second to second, so they are read again beside each timed run."""

    def __init__(self, engine: Engine) -> None:
        costs = [call.cost for call in engine.image.calls]
        dtypes = sorted({cost.dtype for cost in costs if cost.operations or cost.operations_per_key})
        self._bandwidth, self._arithmetic = engine.executable.meters(dtypes)

    def read(self) -> Limits:
        return Limits(self._bandwidth(), {dtype: meter() for dtype, meter in self._arithmetic.items()})


def random_ids(engine: Engine, count: int) -> list[int]:
    return np.random.default_rng(0).integers(min(engine.image.id_limit, engine.image.vocabulary), size=count).tolist()


def seconds(phase: str, start: Sequence, ids: list[int]) -> float:
    """The time to add the tokens to a fork of `start`: all at once for "prefill", and one by one for "decode"."""
    sequence, started = start.fork(), time.perf_counter()
    for piece in ([x] for x in ids) if phase == "decode" else [ids]:
        sequence.commit(piece)
    return time.perf_counter() - started


def kernel_shares(phase: str, start: Sequence, ids: list[int]) -> dict[str, float]:
    """Each kernel's share of the time that `seconds` gives."""
    engine, state = start.engine, start.fork().state
    stamps = np.zeros(len(engine.image.calls) + 1, np.int64)
    cycles: dict[str, float] = defaultdict(float)
    while ids:
        rows = 1 if phase == "decode" else engine.pass_rows(state.length)
        chunk, ids = ids[:rows], ids[rows:]
        engine.run([Work(state, chunk, wanted=int(phase == "decode" or not ids))], stamps)
        for call, spent in zip(engine.image.calls, np.diff(stamps).tolist(), strict=True):
            cycles[call.kernel] += spent
    return {kernel: spent / (sum(cycles.values()) or 1) for kernel, spent in cycles.items()}
