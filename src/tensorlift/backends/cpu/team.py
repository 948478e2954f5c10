"""A persistent team of threads. Workers spin in native code between passes, and park in Python when idle.

A pass is a series of phases: the calls between two barriers. Each phase is cut into one share for each thread. A thread
runs its own share, and then any share that nobody has started. So a barrier waits for work and never for a thread, and
a thread that the system is not running holds nothing up unless it is in the middle of a share.
"""

import ctypes
import os
import threading
import weakref
from collections.abc import Sequence
from enum import IntEnum
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.jit import Library

TEAM_FUNCTIONS = ("lead", "follow")


class Header(IntEnum):
    """The int64 slots at the start of each share's scratch memory.

    NEXT_ITEM belongs to `Kernel.balance`, STRIDE is the distance to the next share's header, and STARTED counts the
    phases in which this share has been claimed.
    """

    NEXT_ITEM = 0
    STRIDE = 8
    STARTED = 16
    SLOTS = 32


SCRATCH_HEADER_BYTES = 8 * Header.SLOTS


class Shared(IntEnum):
    """The int64 slots that the team shares. Phases are numbered on from pass to pass.

    The present pass has those from FIRST_PHASE up to END_PHASE, and FINISHED counts the shares of all phases so far.
    Those two have a pair of cache lines each.
    """

    THREADS, PHASES, PHASE_COUNT, SCRATCH, SCRATCH_BYTES, YIELD, PROFILE, FIRST_PHASE = range(8)
    END_PHASE = 16
    FINISHED = 32
    SLOTS = 48


class NativeCall(NamedTuple):
    """The last three are the `Stream` of this call, with its address for an offset."""

    function: int
    arguments: int
    waits: bool
    stream: int = 0
    stream_items: int = 0
    stream_item_bytes: int = 0


class Phase(IntEnum):
    """The int64 slots of a phase: where its calls start and end, and the first `Stream` of a later phase."""

    CALLS, CALLS_END, STREAM, STREAM_ITEMS, STREAM_ITEM_BYTES, SLOTS = range(6)


CALL_SLOTS = len(NativeCall._fields)


class CallList:
    """A pass's calls, and their phases, as native code reads them."""

    def __init__(self, calls: Sequence[NativeCall]) -> None:
        self.calls = np.array(calls, np.int64).reshape(-1, CALL_SLOTS)
        self.phases = self._phases(calls, [call.waits for call in calls])
        self.profiled_phases = self._phases(calls, [True] * len(calls))

    def _phases(self, calls: Sequence[NativeCall], waits: list[bool]) -> np.ndarray:
        address, stride = self.calls.ctypes.data, self.calls.strides[0]
        phases, end = [], len(calls)
        later_stream = next_stream = (0, 0, 0)
        for number, call in reversed(list(enumerate(calls))):
            if call.stream_items:
                next_stream = call.stream, call.stream_items, call.stream_item_bytes
            if waits[number] or not number:
                phases.append((address + number * stride, address + end * stride, *later_stream))
                end, later_stream = number, next_stream
        return np.array(phases[::-1], np.int64)


class Team:
    """One pass at a time: the caller holds a lock around `run`."""

    def __init__(self, library: Library, threads: int, scratch_bytes: int) -> None:
        self.threads = threads
        self._library = library
        self._start(scratch_bytes)

    def reserve(self, scratch_bytes: int) -> None:
        """For the kernels of a further image."""
        if scratch_bytes > self._scratch_bytes:
            outgrown = self._crew
            self._start(scratch_bytes)
            outgrown.dismiss()

    def _start(self, scratch_bytes: int) -> None:
        crew = _Crew(self._library, self.threads, scratch_bytes)
        weakref.finalize(self, crew.dismiss)
        crew.start()
        self._crew, self._scratch_bytes = crew, scratch_bytes

    def run(self, calls: CallList, profile: np.ndarray | None = None) -> None:
        """`profile` receives the cycle counter at the start and after each call, at the price of a barrier each."""
        if self._crew.process != os.getpid():  # Threads do not survive a fork.
            self._start(self._scratch_bytes)
        self._crew.run(calls.phases if profile is None else calls.profiled_phases, profile)


class _Crew:
    """What the workers share. It holds no reference to the Team, which can therefore be collected."""

    def __init__(self, library: Library, threads: int, scratch_bytes: int) -> None:
        self.process = os.getpid()
        self._library = library
        self._lead = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library["lead"])
        self._follow = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(library["follow"])
        self._scratch = system.zeroed_memory(threads * scratch_bytes)
        self._scratch.view(np.int64).reshape(threads, -1)[:, Header.STRIDE] = scratch_bytes
        self._shared = system.zeroed_memory(8 * Shared.SLOTS).view(np.int64)
        self._address = self._shared.ctypes.data
        settings = threads, self._scratch.ctypes.data, scratch_bytes, system.yield_function()
        self._shared[[Shared.THREADS, Shared.SCRATCH, Shared.SCRATCH_BYTES, Shared.YIELD]] = settings
        # Each worker parks on its own queue: True is a pass, and False its dismissal. A queue takes no lock in Python,
        # which Ctrl-C could leave held, or which a worker could hold as the collector makes it dismiss the crew.
        self._orders: list[SimpleQueue[bool]] = [SimpleQueue() for _ in range(1, threads)]
        self._phases: np.ndarray | None = None
        # A team of one has nobody to stay near.
        self._cpus = system.team_cpus(threads) if threads > 1 else None
        self._workers = [threading.Thread(target=self._work, args=(n,), daemon=True) for n in range(1, threads)]

    def start(self) -> None:
        with system.thread_kept_on(self._cpus):  # New threads inherit this.
            for worker in self._workers:
                worker.start()

    def run(self, phases: np.ndarray, profile: np.ndarray | None) -> None:
        shared = self._shared
        if phases is not self._phases:
            self._phases = None  # An interrupt must not leave it naming a table that the team no longer has.
            shared[Shared.PHASES], shared[Shared.PHASE_COUNT] = phases.ctypes.data, len(phases)
            self._phases = phases
        shared[Shared.PROFILE] = 0 if profile is None else profile.ctypes.data
        for orders in self._orders:
            if orders.empty():
                orders.put(True)
        with system.thread_kept_on(self._cpus):
            self._lead(self._address)

    def _work(self, thread: int) -> None:
        while self._orders[thread - 1].get():
            self._follow(self._address, thread)

    def dismiss(self) -> None:
        """Waits for the workers, since the code that they spin in is about to be freed."""
        if self.process != os.getpid():
            return
        for orders in self._orders:
            orders.put(False)
        for worker in self._workers:
            if worker.is_alive() and worker is not threading.current_thread():
                worker.join()
