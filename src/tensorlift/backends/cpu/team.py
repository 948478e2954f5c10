"""A persistent team of threads. Workers spin in native code between passes, and park in Python when idle."""

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.jit import Library

TEAM_FUNCTIONS = ("lead", "follow")
# Each thread's scratch memory starts with int64 slots: its claims on work, and the distance to the next thread's.
SCRATCH_HEADER_BYTES = 128
SCRATCH_STRIDE_SLOT = 8


class Job(IntEnum):
    """The int64 slots that the team shares. The two counters have a pair of cache lines each."""

    THREADS, CALLS, CALL_COUNT, SCRATCH, SCRATCH_BYTES, YIELD, PROFILE, ARRIVED_BEFORE = range(8)
    GENERATION = 16
    ARRIVED = 32
    SLOTS = 48


class NativeCall(NamedTuple):
    """The last three are the `Stream` of this call or of the next that has one, with its address for an offset."""

    function: int
    arguments: int
    waits: bool
    stream: int = 0
    stream_items: int = 0
    stream_item_bytes: int = 0


CALL_SLOTS = len(NativeCall._fields)


def call_table(calls: Sequence[NativeCall]) -> np.ndarray:
    return np.array(calls, np.int64).reshape(-1, CALL_SLOTS)


class Team:
    """One pass at a time: the caller holds a lock around `run`."""

    def __init__(self, library: Library, threads: int, scratch_bytes: int) -> None:
        self.threads = threads
        self._library = library
        self._scratch_bytes = scratch_bytes
        self._start()

    def _start(self) -> None:
        self._crew = _Crew(self._library, self.threads, self._scratch_bytes)
        weakref.finalize(self, self._crew.dismiss)

    def run(self, calls: np.ndarray, profile: np.ndarray | None = None) -> None:
        """`profile` receives the cycle counter at the start and after each call, at the price of a barrier each."""
        if self._crew.process != os.getpid():  # Threads do not survive a fork.
            self._start()
        self._crew.run(calls, profile)


class _Crew:
    """What the workers share. It holds no reference to the Team, which can therefore be collected."""

    def __init__(self, library: Library, threads: int, scratch_bytes: int) -> None:
        self.process = os.getpid()
        self._library = library
        self._lead = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["lead"])
        self._follow = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)(
            library["follow"]
        )
        self._scratch = system.zeroed_memory(threads * scratch_bytes)
        self._scratch.view(np.int64).reshape(threads, -1)[:, SCRATCH_STRIDE_SLOT] = scratch_bytes
        self._job = system.zeroed_memory(8 * Job.SLOTS).view(np.int64)
        self._address = self._job.ctypes.data
        settings = threads, self._scratch.ctypes.data, scratch_bytes, system.yield_function()
        self._job[[Job.THREADS, Job.SCRATCH, Job.SCRATCH_BYTES, Job.YIELD]] = settings
        self._changed = threading.Condition()
        self._running = self._dismissed = False
        self._parked = 0
        self._calls: np.ndarray | None = None
        self._workers = [threading.Thread(target=self._work, args=(n,), daemon=True) for n in range(1, threads)]
        for worker in self._workers:
            worker.start()

    def run(self, calls: np.ndarray, profile: np.ndarray | None) -> None:
        job = self._job
        if calls is not self._calls:
            job[Job.CALLS], job[Job.CALL_COUNT], self._calls = calls.ctypes.data, len(calls), calls
        job[Job.PROFILE] = 0 if profile is None else profile.ctypes.data
        try:
            self._running = True
            if self._parked:
                with self._changed:
                    self._changed.notify_all()
            self._lead(self._address)
        finally:
            self._running = False

    def _work(self, thread: int) -> None:
        seen = 0
        while True:
            with self._changed:
                self._parked += 1
                self._changed.wait_for(lambda: self._running or self._dismissed)
                self._parked -= 1
                if not self._running:
                    return
            seen = self._follow(self._address, thread, seen)

    def dismiss(self) -> None:
        """Waits for the workers, since the code that they spin in is about to be freed."""
        if self.process != os.getpid():
            return
        with self._changed:
            self._dismissed = True
            self._changed.notify_all()
        for worker in self._workers:
            if worker is not threading.current_thread():
                worker.join()
