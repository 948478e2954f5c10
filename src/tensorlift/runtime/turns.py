"""Fair turns on a team of threads."""

import ctypes
import threading
from collections.abc import Callable
from time import perf_counter
from typing import Any

from tensorlift.forks import freed_in_children, renewed_in_children


class Turns:
    """A re-entrant lock, for `with`, that threads get in the order in which they asked.

    Python's own goes to whoever asks while it is free. A thread that runs pass after pass asks again before a waiting
    one has woken, and so would starve it. Here they wait in a CLH queue: each holds a lock of its own, its *place*,
    until it has the turn, and waits on the place before it. The queue only orders them, and `_held` alone excludes.

    Ctrl-C can land at the start of any Python function, so a method that released `_held` might never get to it.
    `__exit__` is therefore a property, which hands `with` the lock's own method, written in C.
    """

    def __init__(self) -> None:
        self._held: Any = freed_in_children(threading.RLock())
        self._last_place = threading.Lock()
        renewed_in_children(self, Turns._empty_queue)
        self.is_wanted = ctypes.c_int64(0)  # whether anyone waits, where native code can see it
        self.waited_seconds = 0.0  # for the present turn. Exactly 0 if nobody else had or wanted it

    @property
    def __enter__(self) -> Callable[[], object]:
        return self._held.__enter__ if self._held._is_owned() else self._take

    @property
    def __exit__(self) -> Callable[..., None]:
        return self._held.__exit__

    def _take(self) -> None:
        held, place = self._held, threading.Lock()
        try:
            with place:
                ahead, self._last_place = self._last_place, place
                if not ahead.locked() and held.acquire(blocking=False):
                    self.waited_seconds = 0.0
                else:
                    asked, self.is_wanted.value = perf_counter(), 1
                    with ahead:
                        held.acquire()
                    self.waited_seconds = perf_counter() - asked
                self.is_wanted.value = self._last_place is not place
        except BaseException:
            if held._is_owned():
                held.release()
            raise

    def _empty_queue(self) -> None:
        self._last_place = threading.Lock()
