"""The thread that runs a language model's scheduler, and how the event loop talks to it."""

import asyncio
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter

from tensorlift.decoding.budget import Budget, default_bytes
from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.options import Options
from tensorlift.decoding.scheduler import Events, Scheduler
from tensorlift.decoding.transcript import Piece
from tensorlift.model import Model
from tensorlift.runtime.engine import Engine
from tensorlift.runtime.loaded import LoadedImage
from tensorlift.runtime.turns import Turns
from tensorlift.server.errors import ApiError, failure, shutting_down
from tensorlift.server.settings import Settings
from tensorlift.server.worker import Lane, Worker

EventQueue = asyncio.Queue[Piece | ApiError]

_LONGEST_TURN_SECONDS = 0.25
# Of the usual second, for a pass that reads a prompt while other models want the threads.
_PASS_SHARE_BESIDE_OTHERS = 0.2
_COUNTERS = (
    *("passes", "computed_prompt_tokens", "cached_prompt_tokens", "generated_tokens"),
    *("drafted_tokens", "accepted_tokens", "cancelled", "preempted"),
)


class Runner(Worker):
    def __init__(self, model: Model, settings: Settings, others: Sequence[LoadedImage] = ()) -> None:
        """`others` are the server's other models. The language models get equal shares of the memory."""
        self._wake = threading.Event()
        super().__init__(settings, Lane(self._has_work, self._take_turn, self._wake))
        self._engine = engine = model.engine
        draft = model.drafting_engine(Options(decode=settings.decode, draft=settings.draft))
        limit = settings.memory_mb << 20 if settings.memory_mb else default_bytes(engine, draft, *others)
        shares = 1 + sum(isinstance(x, Engine) for x in others)
        self.budget = Budget(engine.image, limit // shares, (settings.prefix_cache_mb << 20) // shares)
        self.scheduler = Scheduler(engine, model.modes.pacers, settings.slots, self.budget)
        self._turns = engine.turns if others else Turns()
        self._listeners: dict[Decoder, EventQueue] = {}

    def stop(self) -> None:
        super().stop()
        for events in self._listeners.values():
            events.put_nowait(shutting_down())

    @contextmanager
    def running(self, decoders: list[Decoder]) -> Iterator[EventQueue]:
        """Their events. Leaving cancels those that have not finished."""
        if self._is_stopped:
            raise shutting_down()
        events = EventQueue()
        self._listeners.update(dict.fromkeys(decoders, events))
        self.scheduler.add(*(x for x in decoders if x.needs_pass))
        for decoder in decoders:
            if not decoder.needs_pass:
                events.put_nowait(decoder.transcript.empty_piece())
        self._wake.set()
        try:
            yield events
        finally:
            for decoder in decoders:
                decoder.is_cancelled = True
                del self._listeners[decoder]

    def gauges(self) -> dict[str, int]:
        scheduler = self.scheduler
        return {
            "running": len(scheduler.running),
            "waiting": len(scheduler.waiting),
            "prefix_cache_bytes": scheduler.prefixes.bytes,
            "memory_budget_bytes": self.budget.bytes,
        }

    def counters(self) -> dict[str, int]:
        return {name: self.scheduler.counts[name] for name in _COUNTERS}

    def _has_work(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting)

    def _take_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        """It keeps the threads for as long as it waited for them.

        Pass for pass, a stream would get one token for each of an encoder's far longer passes.
        """
        with self._turns:
            waited = self._turns.waited_seconds
            self._engine.longest_pass = _PASS_SHARE_BESIDE_OTHERS if waited else 1.0
            left = min(waited, _LONGEST_TURN_SECONDS)
            while self._has_work():
                started = perf_counter()
                if events := self.scheduler.step():
                    # Once for the whole pass: each wake-up takes a core from the next one.
                    loop.call_soon_threadsafe(self._deliver, events)
                seconds = perf_counter() - started
                # It stops short, or two language models would outdo each other's turns.
                if (left := left - seconds) <= seconds:
                    break

    def _deliver(self, events: Events) -> None:
        for decoder, event in events:
            if decoder in self._listeners:
                self._listeners[decoder].put_nowait(event if isinstance(event, Piece) else failure(event))
