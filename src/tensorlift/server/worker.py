"""What the runners of language models and of encoders share: a thread, and room for so many requests."""

import asyncio
import threading
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from tensorlift.server.errors import ApiError
from tensorlift.server.settings import Settings


class Worker:
    """Its public methods are for the event loop's thread."""

    def __init__(self, settings: Settings) -> None:
        self.capacity, self.reserved = settings.slots + settings.queue, 0
        self._wake = threading.Event()
        self._is_stopped = False

    @asynccontextmanager
    async def started(self) -> AsyncIterator[None]:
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

    def _has_work(self) -> bool:
        raise NotImplementedError

    def _take_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        raise NotImplementedError

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._is_stopped:
            if self._has_work():
                self._take_turn(loop)
            else:
                self._wake.wait()
                self._wake.clear()
