"""Continuous batching: which rows go into each pass, and what becomes of its logits."""

import logging
import sys
from collections import deque
from dataclasses import dataclass
from typing import Any

from tensorlift.backends.image import FREE_REWIND
from tensorlift.errors import TensorliftError
from tensorlift.runtime.engine import Engine, Work
from tensorlift.runtime.state import State
from tensorlift.server.budget import Budget, is_out_of_memory
from tensorlift.server.errors import ApiError
from tensorlift.server.job import Event, Job
from tensorlift.server.prefixes import SPACING, Prefixes

# Of a pass's usual work. Streams pause for each chunk of a prompt, and smaller chunks would waste reads of the weights.
_SHARE_BESIDE_STREAMS = 0.04
# Few replies reach their limit, and room for all of one that has none would keep every other job out.
_RESERVED_REPLY_TOKENS = 256

_log = logging.getLogger(__name__)

Events = list[tuple[Job, Event]]


@dataclass
class Counts:
    passes: int = 0
    computed_prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    cancelled: int = 0
    preempted: int = 0


class Batch:
    """Jobs join and leave between passes. Since logits do not depend on the batch, neither does a reply."""

    def __init__(self, engine: Engine, slots: int, prefix_bytes: int, memory_bytes: int = sys.maxsize) -> None:
        self._engine, self._slots = engine, slots
        self.budget, self.prefixes, self.counts = Budget(engine.image, memory_bytes), Prefixes(prefix_bytes), Counts()
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, State] = {}  # oldest first

    def step(self) -> Events:
        """One pass, if there is anything to do. If the model fails, the running jobs end and the waiting ones go on."""
        events = Events()
        try:
            self._admit()
            self._run_what_fits(events)
        except Exception as error:
            _log.exception("a pass failed")
            events += [(job, _failure(error)) for job in self.running]
            self.running.clear()
        return events

    def _admit(self) -> None:
        for job in [job for job in self.running if job.is_cancelled]:
            self._release(job)
            self.counts.cancelled += 1
        for job in [job for job in list(self.waiting) if job.is_cancelled]:
            self.waiting.remove(job)
            self.counts.cancelled += 1
        # The oldest job always runs, so each one finishes in the end.
        while len(self.running) > 1 and self.budget.room(len(job.ids) for job in self.running) < 0:
            self.waiting.appendleft(self._preempt())
        while self.waiting and len(self.running) < self._slots:
            if self.running and self.budget.room(map(_reserved_tokens, (*self.running, self.waiting[0]))) < 0:
                break
            self._start(self.waiting.popleft())

    def _start(self, job: Job) -> None:
        self.running[job] = State(self._engine.image, self._engine.memory, in_slabs=False)
        if job.is_reading:
            job.cached_tokens = 0

    def _release(self, job: Job) -> None:
        self.prefixes.keep(job.ids, self.running[job])
        del self.running[job]

    def _preempt(self) -> Job:
        """Takes the youngest job out. It later reads its tokens again, or those that the prefix cache has lost."""
        self._release(job := next(reversed(self.running)))
        self.counts.preempted += 1
        return job

    def _run_what_fits(self, events: Events) -> None:
        """The system may refuse memory that the budget allows. A job then fails only if it cannot run alone."""
        preempted: list[Job] = []
        try:
            while self.running and not self._try_pass(events):
                if self.prefixes.bytes:
                    self.prefixes.shrink(0)
                elif len(self.running) > 1:
                    preempted.append(self._preempt())
                    self.prefixes.shrink(0)  # which has just been given its state
                else:
                    events.append((self.running.popitem()[0], _failure(MemoryError())))
                    if preempted:
                        self._start(preempted.pop())
        finally:
            self.waiting.extendleft(preempted)

    def _try_pass(self, events: Events) -> bool:
        """Whether there was memory for it."""
        try:
            plan = self._plan()
            self._make_room(plan)
            logits = self._engine.run(list(plan.values()))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            self.budget.lower(self.prefixes.bytes + sum(state.bytes for state in self.running.values()))
            _log.warning("The system refused memory, so fewer requests run at once for a while. See --memory-mb.")
            for job in [job for job, state in self.running.items() if state.is_lost]:
                self._start(job)
            return False
        self._accept(plan, logits, events)
        return True

    def _make_room(self, plan: dict[Job, Work]) -> None:
        """Before the pass, since a recurrent state is lost in one that fails."""
        lengths = (state.length + len(plan[job].ids if job in plan else ()) for job, state in self.running.items())
        self.prefixes.shrink(self.budget.room(lengths), self.running.values())
        for work in plan.values():
            work.state.make_room(len(work.ids))

    def _plan(self) -> dict[Job, Work]:
        """A row for each reply in progress, and then chunks of prompts."""
        plan = {job: Work(state, job.ids[-1:], 1) for job, state in self.running.items() if not self._is_behind(job)}
        share, room, taken = _SHARE_BESIDE_STREAMS if plan else 1.0, self._engine.image.max_rows - len(plan), 0
        for job in self._readers():
            if taken < min(room, self._engine.pass_rows(self.running[job].length, share)):
                state = self._reuse(job)
                if (rows := min(room, self._engine.pass_rows(state.length, share)) - taken) > 0:
                    plan[job] = _next_chunk(job.ids, state, rows)
                    taken += len(plan[job].ids)
        return plan

    def _is_behind(self, job: Job) -> bool:
        """Whether it has its prompt to read, or also its reply so far, after being preempted."""
        return job.is_reading or self.running[job].length < len(job.ids) - 1

    def _readers(self) -> list[Job]:
        reading = [job for job in self.running if self._is_behind(job)]
        # A prompt's other choices wait for the first, whose state they then reuse.
        reading = [job for job in reading if job.leader not in reading]
        # Oldest first and shortest first take turns, so that a long prompt neither blocks nor starves.
        if self.counts.passes % 2:
            reading.sort(key=lambda job: len(job.ids) - self.running[job].length)
        return reading

    def _reuse(self, job: Job) -> State:
        """Asked before each chunk, since another job may have got further. The last token must run, for its logits."""
        length = self.running[job].length
        if state := self.prefixes.longest(job.ids[:-1], beyond=length):
            self.running[job] = state
            job.cached_tokens += job.is_reading * (state.length - length)
            self.counts.cached_prompt_tokens += job.is_reading * (state.length - length)
        return self.running[job]

    def _accept(self, plan: dict[Job, Work], logits: Any, events: Events) -> None:
        row = 0
        self.counts.passes += 1
        for job, work in plan.items():
            self.counts.computed_prompt_tokens += job.is_reading * len(work.ids)
            if _is_worth_keeping(job, work.state):
                self.prefixes.keep(job.ids, work.state)
            if work.wanted:
                events.append((job, self._choose(job, logits[row : row + 1])))
                row += 1

    def _choose(self, job: Job, logits: object) -> Event:
        try:
            piece = job.choose(logits, self._engine)
        except (TensorliftError, MemoryError) as error:
            del self.running[job]
            return _failure(error) if is_out_of_memory(error) else ApiError(500, str(error))
        self.counts.generated_tokens += 1
        if piece.finish_reason:
            self._release(job)
            self.budget.recover()
        return piece


def _failure(error: Exception) -> ApiError:
    if is_out_of_memory(error):
        return ApiError(503, "the server could not get memory")
    return ApiError(500, f"the model failed: {error}")


def _reserved_tokens(job: Job) -> int:
    return min(len(job.prompt) + job.transcript.budget, len(job.ids) + _RESERVED_REPLY_TOKENS)


def _next_chunk(prompt: list[int], state: State, rows: int) -> Work:
    if state.forgets:
        rows = min(rows, SPACING - state.length % SPACING)
    chunk = prompt[state.length : state.length + rows]
    if state.length + rows < len(prompt):
        return Work(state, chunk, wanted=0, rewindable=0)
    # A retry drops the prompt's last token, and the next turn may drop how the template opened the reply.
    return Work(state, chunk, wanted=1, rewindable=FREE_REWIND)


def _is_worth_keeping(job: Job, state: State) -> bool:
    """Before the job's end. A state that does not forget is kept early only for requests that run beside this one."""
    if state.forgets:
        return state.length % SPACING == 0 or state.length == len(job.prompt)
    return job.is_reading
