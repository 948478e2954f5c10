"""Times prefill, decode and an encoder's texts, and counts the least time that they could take on this machine."""

import time
from collections import defaultdict
from statistics import median
from typing import NamedTuple

import numpy as np

from tensorlift.runtime.encoding import EncoderEngine
from tensorlift.runtime.engine import Engine, Work
from tensorlift.runtime.loaded import LoadedImage
from tensorlift.runtime.sequence import Sequence
from tensorlift.specs import AttentionSpec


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

    def least_encoding_seconds(self, engine: EncoderEngine, texts: int, length: int) -> dict[str, float]:
        """By kernel, for its arithmetic. An encoder's weights may stay in the cache, so reading them is no bound."""
        floors: dict[str, float] = defaultdict(float)
        for call in engine.image.calls:
            cost, specs = call.cost, [engine.program.specs[x] for x in call.specs]
            is_causal = any(isinstance(x, AttentionSpec) and x.mask.causal for x in specs)
            seen = np.arange(length) + 1 if is_causal else np.full(length, length)
            keys, rows = int(np.minimum(seen, cost.reach or length).sum()), length if call.space == "tokens" else 1
            if operations := cost.operations * rows + cost.operations_per_key * keys:
                floors[call.kernel] += texts * operations / self.operations_per_second[cost.dtype]
        return floors


class Gauge:
    """A shared machine's limits change from second to second, so they are read again beside each timed run."""

    def __init__(self, engine: LoadedImage) -> None:
        costs = [call.cost for call in engine.image.calls]
        dtypes = sorted({cost.dtype for cost in costs if cost.operations or cost.operations_per_key})
        self._bandwidth, self._arithmetic = engine.executable.meters(dtypes)

    def read(self) -> Limits:
        return Limits(self._bandwidth(), {dtype: meter() for dtype, meter in self._arithmetic.items()})


def random_ids(engine: LoadedImage, count: int) -> list[int]:
    image = engine.image
    limit = image.id_limit if image.encoding else min(image.id_limit, image.vocabulary)
    return np.random.default_rng(0).integers(limit, size=count).tolist()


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
    return _shares(cycles)


def encoding_seconds(engine: EncoderEngine, texts: int, length: int) -> float:
    """Without tokenising."""
    (lengths, ids, marks), started = _random_texts(engine, texts, length), time.perf_counter()
    engine.encode(lengths, ids, **marks)
    return time.perf_counter() - started


def encoding_shares(engine: EncoderEngine, texts: int, length: int) -> dict[str, float]:
    """Each kernel's share of one pass of such texts."""
    length = min(length, engine.image.max_rows)
    lengths, ids, marks = _random_texts(engine, min(texts, engine.image.max_rows // length), length)
    cycles: dict[str, float] = defaultdict(float)
    for call, spent in zip(engine.image.calls, engine.profile(lengths, ids, **marks).tolist(), strict=True):
        cycles[call.kernel] += spent
    return _shares(cycles)


def _random_texts(
    engine: EncoderEngine, texts: int, length: int
) -> tuple[list[int], np.ndarray, dict[str, np.ndarray]]:
    marks = {name: np.full(texts * length, min(1, limit - 1)) for name, limit in engine.encoding.marks.items()}
    return [length] * texts, np.array(random_ids(engine, texts * length)), marks


def _shares(cycles: dict[str, float]) -> dict[str, float]:
    return {kernel: spent / (sum(cycles.values()) or 1) for kernel, spent in cycles.items()}
