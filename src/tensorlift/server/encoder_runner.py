"""The thread that runs an encoder. It packs the texts of all requests into passes, and none waits for another's end."""

import asyncio
import logging
from collections import Counter, deque
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from tensorlift.encoding.tokenizer import Tokens
from tensorlift.runtime.encoding import EncoderEngine
from tensorlift.server.errors import ApiError, failure, shutting_down
from tensorlift.server.settings import Settings
from tensorlift.server.worker import Worker

# Of the usual second. A stream waits for one pass of each busy encoder.
_PASS_SHARE = 0.2
_COUNTERS = ("passes", "encoded_texts", "encoded_tokens", "truncated_texts", "cancelled")

_log = logging.getLogger(__name__)


def joined(parts: Sequence[Tokens]) -> Tokens:
    lengths, ids = np.concatenate([x.lengths for x in parts]), np.concatenate([x.ids for x in parts])
    marks = {name: np.concatenate([x.marks[name] for x in parts]) for name in parts[0].marks}
    return Tokens(lengths, ids, marks, sum(x.cut for x in parts))


class _Job:
    """One request's texts. Those before `done` have their rows."""

    def __init__(self, tokens: Tokens, width: int) -> None:
        self._tokens, self._edges = tokens, np.concatenate([[0], tokens.lengths.cumsum()])
        self.rows, self.done = np.empty((len(tokens.lengths), width), np.float32), 0
        self.ended: asyncio.Future[ApiError | None] = asyncio.get_running_loop().create_future()

    @property
    def tokens_left(self) -> int:
        return int(self._edges[-1] - self._edges[self.done])

    def fitting(self, room: int) -> int:
        """How many of the next texts fit in so many tokens."""
        return int(self._edges.searchsorted(self._edges[self.done] + room, "right")) - 1 - self.done

    def next_texts(self, count: int) -> Tokens:
        (lengths, ids, marks, _), end = self._tokens, self.done + count
        span = slice(self._edges[self.done], self._edges[end])
        return Tokens(lengths[self.done : end], ids[span], {name: x[span] for name, x in marks.items()}, 0)

    def end(self, error: ApiError | None) -> None:
        if not self.ended.done():
            self.ended.set_result(error)


class EncoderRunner(Worker):
    def __init__(self, engine: EncoderEngine, settings: Settings) -> None:
        super().__init__(settings)
        self._engine = engine
        self._pass_rows = engine.executable.pass_rows(engine.image.max_rows // 2, _PASS_SHARE)
        self._counts: Counter[str] = Counter()
        self._open: set[_Job] = set()  # the event loop's
        self._queue: deque[_Job] = deque()  # by how long ago each was last in a pass

    def stop(self) -> None:
        super().stop()
        for job in self._open:
            job.end(shutting_down())

    async def rows(self, tokens: Tokens) -> np.ndarray:
        """One for each text. Cancelling drops the texts that are not yet in a pass."""
        if self._is_stopped:
            raise shutting_down()
        self._counts["truncated_texts"] += tokens.cut
        self._open.add(job := _Job(tokens, self._engine.width))
        self._queue.append(job)
        self._wake.set()
        try:
            if error := await job.ended:
                raise error
        finally:
            self._open.remove(job)
        return job.rows

    def gauges(self) -> dict[str, int]:
        return {"encoding": len(self._open)}

    def counters(self) -> dict[str, int]:
        return {name: self._counts[name] for name in _COUNTERS}

    def _has_work(self) -> bool:
        return bool(self._queue)

    def _take_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        for job in [x for x in self._queue.copy() if x.ended.done()]:
            self._queue.remove(job)
            self._counts["cancelled"] += 1
        if not (plan := self._plan()):
            return
        error = None
        try:
            self._run(plan)
        except Exception as cause:
            _log.exception("a pass failed")
            error = failure(cause)
        for job in plan:
            self._queue.remove(job)
            if job.tokens_left and not error:
                self._queue.append(job)
            else:
                loop.call_soon_threadsafe(job.end, error)

    def _plan(self) -> dict[_Job, Tokens]:
        """The longest waiting and the smallest take turns to go first, so a large job neither blocks nor starves."""
        jobs = list(self._queue.copy())
        if self._counts["passes"] % 2:
            jobs.sort(key=attrgetter("tokens_left"))
        plan: dict[_Job, Tokens] = {}
        room = self._pass_rows
        for job in jobs:
            # A text that is longer than a pass goes alone, and the engine takes it step by step.
            if room > 0 and (count := max(job.fitting(room), not plan)):
                plan[job] = job.next_texts(count)
                room -= len(plan[job].ids)
        return plan

    def _run(self, plan: dict[_Job, Tokens]) -> None:
        lengths, ids, marks, _ = joined(list(plan.values()))
        rows = self._engine.encode(lengths, ids, **marks)
        self._counts.update(passes=1, encoded_texts=len(lengths), encoded_tokens=len(ids))
        for job, texts in plan.items():
            count = len(texts.lengths)
            job.rows[job.done : job.done + count], rows = rows[:count], rows[count:]
            job.done += count
