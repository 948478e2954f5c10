"""What the runners of language models and of encoders share: threads, and room for so many requests."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import NamedTuple

from tensorlift.server.errors import ApiError
from tensorlift.server.settings import Settings


class Lane(NamedTuple):
    """What one thread does. It sleeps while it has no work, until `wake` is set."""

    has_work: Callable[[], object]
    take_turn: Callable[[asyncio.AbstractEventLoop], None]
    wake: threading.Event


class Worker:
    """Its public methods are for the event loop's thread."""

    def __init__(self, settings: Settings, *lanes: Lane) -> None:
        self.capacity, self.reserved = settings.slots + settings.queue, 0
        self._lanes, self._is_stopped = lanes, False

    @asynccontextmanager
    async def started(self) -> AsyncIterator[None]:
        loop = asyncio.get_running_loop()
        threads = [threading.Thread(target=self._work, args=(x, loop), name="batch", daemon=True) for x in self._lanes]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.stop()
            for thread in threads:
                thread.join()

    def stop(self) -> None:
        """Ends every request that is still open with an error."""
        self._is_stopped = True
        for lane in self._lanes:
            lane.wake.set()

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

    def gauges(self) -> dict[str, int]:
        """By the names in `metrics.py`, as are the counters."""
        raise NotImplementedError

    def counters(self) -> dict[str, int]:
        raise NotImplementedError

    def _work(self, lane: Lane, loop: asyncio.AbstractEventLoop) -> None:
        while not self._is_stopped:
            if lane.has_work():
                lane.take_turn(loop)
            else:
                lane.wake.wait()
                lane.wake.clear()
