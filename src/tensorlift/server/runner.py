"""The thread that runs the scheduler, and how the event loop talks to it."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from tensorlift.decoding.budget import Budget, default_bytes
from tensorlift.decoding.decoder import Decoder
from tensorlift.decoding.options import Options
from tensorlift.decoding.scheduler import Events, Scheduler
from tensorlift.decoding.transcript import Piece
from tensorlift.model import Model
from tensorlift.server.errors import ApiError, failure, shutting_down
from tensorlift.server.settings import Settings

EventQueue = asyncio.Queue[Piece | ApiError]


class Runner:
    """Its methods are for the event loop's thread."""

    def __init__(self, model: Model, settings: Settings) -> None:
        draft = model.drafting_engine(Options(decode=settings.decode, draft=settings.draft))
        limit = settings.memory_mb << 20 if settings.memory_mb else default_bytes(model.engine, draft)
        self.budget = Budget(model.engine.image, limit, settings.prefix_cache_mb << 20)
        self.scheduler = Scheduler(model.engine, model.modes.pacers, settings.slots, self.budget)
        self.capacity, self.reserved = settings.slots + settings.queue, 0
        self._listeners: dict[Decoder, EventQueue] = {}
        self._wake = threading.Event()
        self._is_stopped = False

    @asynccontextmanager
    async def started(self, app: object) -> AsyncIterator[None]:
        thread = threading.Thread(target=self._work, args=(asyncio.get_running_loop(),), name="batch", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self.stop()
            thread.join()

    def stop(self) -> None:
        """Ends every request that is still open with an error."""
        self._is_stopped = True
        self._wake.set()
        for events in self._listeners.values():
            events.put_nowait(shutting_down())

    @contextmanager
    def room_for(self, choices: int) -> Iterator[None]:
        """Held from before a prompt is tokenised until its answer is sent, which bounds all that requests hold."""
        if choices > self.capacity:
            message = f"`n` for each prompt makes {choices} choices, and the server holds {self.capacity}"
            raise ApiError(400, message, "n")
        if self.reserved + choices > self.capacity:
            raise ApiError(429, "the server's slots and queue are full; try again shortly", code="server_busy")
        self.reserved += choices
        try:
            yield
        finally:
            self.reserved -= choices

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

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._is_stopped:
            if not (self.scheduler.running or self.scheduler.waiting):
                self._wake.wait()
                self._wake.clear()
            elif events := self.scheduler.step():
                # Once for the whole pass: each wake-up takes a core from the next one.
                loop.call_soon_threadsafe(self._deliver, events)

    def _deliver(self, events: Events) -> None:
        for decoder, event in events:
            if decoder in self._listeners:
                self._listeners[decoder].put_nowait(event if isinstance(event, Piece) else failure(event))
