"""Packs the texts of an encoder's requests into batches, so that no request waits for another's end."""

import asyncio
import logging
import threading
from collections import Counter, deque
from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from tensorlift.encoding.tokenizer import Tokens
from tensorlift.runtime.encoding import EncoderEngine
from tensorlift.server.errors import ApiError, failure
from tensorlift.server.worker import Lane

_log = logging.getLogger(__name__)


def joined(parts: Sequence[Tokens]) -> Tokens:
    lengths, ids = np.concatenate([x.lengths for x in parts]), np.concatenate([x.ids for x in parts])
    marks = {name: np.concatenate([x.marks[name] for x in parts]) for name in parts[0].marks}
    return Tokens(lengths, ids, marks, sum(x.cut for x in parts))


class Job:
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


class Batcher:
    """The event loop adds jobs, and the thread of its `lane` runs them."""

    def __init__(self, engine: EncoderEngine, batch_tokens: int) -> None:
        self._engine, self._batch_tokens = engine, batch_tokens
        self._queue: deque[Job] = deque()  # by how long ago each was last in a batch
        self.counts: Counter[str] = Counter()
        self.lane = Lane(self._queue.__len__, self._take_turn, threading.Event())

    def add(self, job: Job) -> None:
        self._queue.append(job)
        self.lane.wake.set()

    def _take_turn(self, loop: asyncio.AbstractEventLoop) -> None:
        for job in [x for x in self._queue.copy() if x.ended.done()]:
            self._queue.remove(job)
            self.counts["cancelled"] += 1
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

    def _plan(self) -> dict[Job, Tokens]:
        """The longest waiting and the smallest take turns to go first, so a large job neither blocks nor starves."""
        jobs = list(self._queue.copy())
        if self.counts["batches"] % 2:
            jobs.sort(key=attrgetter("tokens_left"))
        plan: dict[Job, Tokens] = {}
        room = self._batch_tokens
        for job in jobs:
            # A text that is longer than a batch goes alone, and the engine takes it step by step.
            if room > 0 and (count := max(job.fitting(room), not plan)):
                plan[job] = job.next_texts(count)
                room -= len(plan[job].ids)
        return plan

    def _run(self, plan: dict[Job, Tokens]) -> None:
        lengths, ids, marks, _ = joined(list(plan.values()))
        rows = self._engine.encode(lengths, ids, **marks)
        self.counts.update(batches=1, encoded_texts=len(lengths), encoded_tokens=len(ids))
        for job, texts in plan.items():
            count = len(texts.lengths)
            job.rows[job.done : job.done + count], rows = rows[:count], rows[count:]
            job.done += count
