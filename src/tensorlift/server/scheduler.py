"""The thread that runs the batch, and how the event loop talks to it."""

import asyncio
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tensorlift.runtime.engine import Engine
from tensorlift.server.batch import Batch, Events
from tensorlift.server.budget import default_bytes
from tensorlift.server.errors import ApiError, shutting_down
from tensorlift.server.job import Event, Job
from tensorlift.server.settings import Settings


class Scheduler:
    """Its methods are for the event loop's thread."""

    def __init__(self, engine: Engine, settings: Settings) -> None:
        memory = default_bytes(engine) if settings.memory_mb is None else settings.memory_mb << 20
        self.batch = Batch(engine, settings.slots, settings.prefix_cache_mb << 20, memory)
        self.capacity, self.reserved = settings.slots + settings.queue, 0
        self._listeners: dict[Job, asyncio.Queue[Event]] = {}
        self._wake = threading.Event()
        self._is_stopped = False

    @contextmanager
    def started(self) -> Iterator[None]:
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
        self._deliver([(job, shutting_down()) for job in self._listeners])

    @contextmanager
    def room_for(self, choices: int) -> Iterator[None]:
        """Held from before a prompt is tokenised until its answer is sent, which bounds all that requests hold."""
        if choices > self.capacity:
            raise ApiError(
                400, f"`n` for each prompt makes {choices} choices, and the server holds {self.capacity}", "n"
            )
        if self.reserved + choices > self.capacity:
            raise ApiError(429, "the server's slots and queue are full; try again shortly", code="server_busy")
        self.reserved += choices
        try:
            yield
        finally:
            self.reserved -= choices

    @contextmanager
    def running(self, jobs: list[Job]) -> Iterator[asyncio.Queue[Event]]:
        """The jobs' events. Leaving cancels those that have not finished."""
        if self._is_stopped:
            raise shutting_down()
        events: asyncio.Queue[Event] = asyncio.Queue()
        self._listeners.update(dict.fromkeys(jobs, events))
        self.batch.waiting.extend(jobs)
        self._wake.set()
        try:
            yield events
        finally:
            for job in jobs:
                job.is_cancelled = True
                del self._listeners[job]

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        batch = self.batch
        while not self._is_stopped:
            if not (batch.running or batch.waiting):
                self._wake.wait()
                self._wake.clear()
            elif events := batch.step():
                # Once for the whole pass: each wake-up takes a core from the next one.
                loop.call_soon_threadsafe(self._deliver, events)

    def _deliver(self, events: Events) -> None:
        for job, event in events:
            if job in self._listeners:
                self._listeners[job].put_nowait(event)
