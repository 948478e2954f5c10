"""Times prefill and decode, and counts the least time that they could take on this machine."""

import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from tensorlift.backends.cpu import ceilings
from tensorlift.backends.cpu.image import Call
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

    def prefill_seconds(self, call: Call, depth: int, tokens: int) -> float:
        """Bound by arithmetic. Only the last token's logits are wanted."""
        cost = call.cost
        operations = cost.operations * (1 if call.in_head else tokens) + cost.operations_per_key * _keys(
            call, depth, tokens
        )
        return operations and operations / self.operations_per_second[cost.dtype]

    def decode_seconds(self, call: Call, depth: int, tokens: int) -> float:
        """Bound by reading the weights and the state once per token."""
        return (call.cost.bytes * tokens + call.cost.bytes_per_key * _keys(call, depth, tokens)) / self.bytes_per_second


def _keys(call: Call, depth: int, tokens: int) -> int:
    return int(np.minimum(np.arange(depth, depth + tokens) + 1, call.cost.reach or depth + tokens).sum())


def random_ids(engine: Engine, count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(min(engine.image.id_limit, engine.image.vocabulary), size=count)


def prefill_seconds(start: Sequence, ids: np.ndarray) -> float:
    sequence, started = start.fork(), time.perf_counter()
    sequence.commit(ids)
    return time.perf_counter() - started


def decode_seconds(start: Sequence, ids: np.ndarray) -> float:
    sequence, started = start.fork(), time.perf_counter()
    for token in ids.reshape(-1, 1):
        sequence.commit(token)
    return time.perf_counter() - started


def kernel_shares(engine: Engine, depth: int, tokens: int, rows_per_pass: int) -> dict[str, float]:
    """Each kernel's share of the time that `tokens` take after `depth` others."""
    state, ids = State(engine.image), random_ids(engine, depth + tokens)
    while state.length < depth:
        engine.run([Work(state, ids[state.length : min(depth, state.length + engine.image.max_rows)], 0)])
    stamps = np.zeros(len(engine.image.calls) + 1, np.int64)
    cycles: dict[str, float] = defaultdict(float)
    while state.length < len(ids):
        chunk = ids[state.length :][: min(rows_per_pass, engine.pass_rows(state.length))]
        engine.run([Work(state, chunk, int(rows_per_pass == 1 or state.length + len(chunk) == len(ids)))], stamps)
        for call, spent in zip(engine.image.calls, np.diff(stamps).tolist(), strict=True):
            cycles[call.kernel] += spent
    return {kernel: spent / (sum(cycles.values()) or 1) for kernel, spent in cycles.items()}
