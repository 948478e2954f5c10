"""Times prefill and decode, and counts the least time that they could take on this machine."""

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tensorlift.backends.cpu import ceilings
from tensorlift.backends.cpu.targets import select_target
from tensorlift.runtime.engine import Engine, Work
from tensorlift.runtime.sequence import Sequence
from tensorlift.runtime.state import State


class Limits(NamedTuple):
    bytes_per_second: float
    operations_per_second: dict[str, float]

    @staticmethod
    def measure(engine: Engine) -> "Limits":
        target, threads = select_target(), engine.threads
        dtypes = {
            call.cost.dtype for call in engine.image.calls if call.cost.operations or call.cost.operations_per_key
        }
        rates = {dtype: ceilings.arithmetic(target, threads, dtype) for dtype in sorted(dtypes)}
        return Limits(ceilings.bandwidth(target, threads), rates)

    def __str__(self) -> str:
        rates = (f"{rate / 1e9:.0f} Gop/s in {dtype}" for dtype, rate in self.operations_per_second.items())
        return ", ".join([f"{self.bytes_per_second / 1e9:.1f} GB/s", *rates])

    def or_higher(self, other: "Limits") -> "Limits":
        """Other work on the machine can only lower a measurement, so the best one is the truest."""
        rates = {
            dtype: max(rate, other.operations_per_second[dtype]) for dtype, rate in self.operations_per_second.items()
        }
        return Limits(max(self.bytes_per_second, other.bytes_per_second), rates)

    def least_seconds(self, engine: Engine, phase: str, depth: int, tokens: int) -> dict[str, float]:
        """By kernel. Prefill is bound by arithmetic, and decode by reading the weights and state once per token."""
        floors: dict[str, float] = defaultdict(float)
        for call in engine.image.calls:
            cost = call.cost
            keys = int(np.minimum(np.arange(depth, depth + tokens) + 1, cost.reach or depth + tokens).sum())
            if phase == "decode":
                floors[call.kernel] += (cost.bytes * tokens + cost.bytes_per_key * keys) / self.bytes_per_second
            elif operations := cost.operations * (1 if call.in_head else tokens) + cost.operations_per_key * keys:
                floors[call.kernel] += operations / self.operations_per_second[cost.dtype]
        return floors


def random_ids(engine: Engine, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(min(engine.image.id_limit, engine.image.vocabulary), size=count)


def seconds(phase: str, start: Sequence, ids: np.ndarray) -> float:
    """The time to add the tokens to a fork of `start`: all at once for "prefill", and one by one for "decode"."""
    sequence, started = start.fork(), time.perf_counter()
    for piece in ids.reshape(-1, 1) if phase == "decode" else [ids]:
        sequence.commit(piece)
    return time.perf_counter() - started


def kernel_shares(engine: Engine, phase: str, depth: int, tokens: int) -> dict[str, float]:
    """Each kernel's share of the time that `tokens` take after `depth` others."""
    state, ids = State(engine.image), random_ids(engine, depth + tokens)
    while state.length < depth:
        engine.run([Work(state, ids[state.length : min(depth, state.length + engine.image.max_rows)], 0)])
    stamps = np.zeros(len(engine.image.calls) + 1, np.int64)
    cycles: dict[str, float] = defaultdict(float)
    while state.length < len(ids):
        chunk = ids[state.length :][: 1 if phase == "decode" else engine.pass_rows(state.length)]
        engine.run([Work(state, chunk, int(phase == "decode" or state.length + len(chunk) == len(ids)))], stamps)
        for call, spent in zip(engine.image.calls, np.diff(stamps).tolist(), strict=True):
            cycles[call.kernel] += spent
    return {kernel: spent / (sum(cycles.values()) or 1) for kernel, spent in cycles.items()}
