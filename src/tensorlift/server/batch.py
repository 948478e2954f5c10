"""Continuous batching: which rows go into each pass, and what becomes of its logits."""

import logging
from collections import deque
from dataclasses import dataclass

from tensorlift.backends.image import FREE_REWIND
from tensorlift.errors import TensorliftError
from tensorlift.runtime.engine import Engine, Work
from tensorlift.runtime.state import State
from tensorlift.server.errors import ApiError
from tensorlift.server.job import Event, Job
from tensorlift.server.prefixes import SPACING, Prefixes

# Of a pass's usual work. Streams pause for each chunk of a prompt, and smaller chunks would waste reads of the weights.
_SHARE_BESIDE_STREAMS = 0.04

Events = list[tuple[Job, Event]]


@dataclass
class Counts:
    passes: int = 0
    computed_prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    generated_tokens: int = 0
    cancelled: int = 0


class Batch:
    """Jobs join and leave between passes. Since logits do not depend on the batch, neither does a reply."""

    def __init__(self, engine: Engine, slots: int, prefix_bytes: int) -> None:
        self._engine, self._slots = engine, slots
        self.prefixes, self.counts = Prefixes(prefix_bytes), Counts()
        self.waiting: deque[Job] = deque()
        self.running: dict[Job, State] = {}  # oldest first

    def step(self) -> Events:
        """One pass, if there is anything to do. If it fails, the running jobs end and the waiting ones go on."""
        events = Events()
        try:
            self._admit()
            if plan := self._plan():
                self._run(plan, events)
        except Exception as error:
            logging.getLogger(__name__).exception("a pass failed")
            is_full = isinstance(error, MemoryError | OSError)
            cause = "the server could not get memory" if is_full else f"the model failed: {error}"
            events += [(job, ApiError(503 if is_full else 500, cause)) for job in self.running]
            self.running.clear()
        return events

    def _admit(self) -> None:
        for job in [job for job in self.running if job.is_cancelled]:
            self.prefixes.keep(job.ids, self.running.pop(job))
            self.counts.cancelled += 1
        for job in [job for job in list(self.waiting) if job.is_cancelled]:
            self.waiting.remove(job)
            self.counts.cancelled += 1
        while self.waiting and len(self.running) < self._slots:
            self.running[self.waiting.popleft()] = State(self._engine.image, self._engine.memory, in_slabs=False)

    def _plan(self) -> dict[Job, Work]:
        """A row for each reply in progress, and then chunks of prompts."""
        plan = {job: Work(state, job.ids[-1:], 1) for job, state in self.running.items() if not job.is_reading}
        share, room, taken = _SHARE_BESIDE_STREAMS if plan else 1.0, self._engine.image.max_rows - len(plan), 0
        for job in self._readers():
            if taken < min(room, self._engine.pass_rows(self.running[job].length, share)):
                state = self._reuse(job)
                if (rows := min(room, self._engine.pass_rows(state.length, share)) - taken) > 0:
                    plan[job] = _next_chunk(job.prompt, state, rows)
                    taken += len(plan[job].ids)
        return plan

    def _readers(self) -> list[Job]:
        reading = [job for job in self.running if job.is_reading]
        # A prompt's other choices wait for the first, whose state they then reuse.
        reading = [job for job in reading if job.leader not in reading]
        # Oldest first and shortest first take turns, so that a long prompt neither blocks nor starves.
        if self.counts.passes % 2:
            reading.sort(key=lambda job: len(job.prompt) - self.running[job].length)
        return reading

    def _reuse(self, job: Job) -> State:
        """Asked before each chunk, since another job may have got further. The last token must run, for its logits."""
        length = self.running[job].length
        if state := self.prefixes.longest(job.prompt[:-1], beyond=length):
            self.running[job] = state
            job.cached_tokens += state.length - length
            self.counts.cached_prompt_tokens += state.length - length
        return self.running[job]

    def _run(self, plan: dict[Job, Work], events: Events) -> None:
        logits, row = self._engine.run(list(plan.values())), 0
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
        except TensorliftError as error:
            del self.running[job]
            return ApiError(500, str(error))
        self.counts.generated_tokens += 1
        if piece.finish_reason:
            self.prefixes.keep(job.ids, self.running[job])
            del self.running[job]
        return piece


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
