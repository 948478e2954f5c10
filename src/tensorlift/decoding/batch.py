"""Many replies for one caller, in shared passes."""

from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import TypeVar

from tensorlift.decoding.budget import Budget, default_bytes
from tensorlift.decoding.completion import Completion
from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.generation import completion_of
from tensorlift.decoding.scheduler import Pacers, Scheduler
from tensorlift.decoding.transcript import Piece
from tensorlift.runtime.engine import Engine

Key = TypeVar("Key")

# With this many rows a pass is bound by arithmetic, so more would gain nothing.
SLOTS = 64
_PREFIX_BYTES = 256 << 20


def batch_scheduler(engine: Engine, pacers: Pacers, slots: int = SLOTS, draft: Engine | None = None) -> Scheduler:
    """It keeps within the free memory, and reads a start that prompts share once."""
    budget = Budget(engine.image, default_bytes(engine, draft), _PREFIX_BYTES)
    return Scheduler(engine, pacers, slots, budget, has_streams=False)


def as_finished(
    scheduler: Scheduler, decoders: Iterable[tuple[Key, Decoder]]
) -> Iterator[tuple[Key, Completion | Exception]]:
    """Takes a decoder only when it has a slot. Its seconds are the clock's, and so include the others' work."""
    untaken = iter(decoders)
    taken: dict[Decoder, tuple[Key, list[Piece], list[float]]] = {}
    while True:
        while len(taken) < scheduler.slots and (entry := next(untaken, None)):
            key, decoder = entry
            if decoder.needs_pass:
                taken[decoder] = key, [], [perf_counter()]
                scheduler.add(decoder)
            else:
                yield key, completion_of(decoder, [], 0, 0.0, 0.0)
        if not taken:
            return
        for decoder, event in scheduler.step():
            key, pieces, times = taken[decoder]
            if isinstance(event, Exception):
                del taken[decoder]
                yield key, event
                continue
            if not pieces:
                times.append(perf_counter())
            pieces.append(event)
            if event.finish_reason:
                del taken[decoder]
                yield key, completion_of(decoder, pieces, 1, times[1] - times[0], perf_counter() - times[1])
