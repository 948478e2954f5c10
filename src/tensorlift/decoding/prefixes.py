"""States that earlier requests left, so that a prompt computes only what they do not cover."""

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence

import numpy as np

from tensorlift.runtime.state import State

# A state that forgets cannot be cut back, so one is kept at each multiple of this. It is a whole number of pages.
SPACING = 256
# Each lookup walks them all.
MOST_STATES = 1024

_TOKEN_BYTES = array("i").itemsize


class Prefixes:
    """States by their tokens, least recently used first. Memory that several share is counted once."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._states: OrderedDict[bytes, State] = OrderedDict()
        self._holders: Counter[int] = Counter()
        self.bytes = 0

    def longest(self, ids: Sequence[int], beyond: int = 0) -> State | None:
        """A state of one's own for as much of the start of `ids` as can be had, if that is over `beyond` tokens."""
        wanted, best, length = _key(ids), None, beyond
        better = wanted[: (length + 1) * _TOKEN_BYTES]
        for key, state in reversed(self._states.items()):
            if length < len(ids) and key.startswith(better) and state.can_rewind(shared := _shared(key, wanted)):
                best, length, better = key, shared, wanted[: (shared + 1) * _TOKEN_BYTES]
        if best is None:
            return None
        self._use(best)
        state = self._states[best].fork()
        state.rewind(length)
        return state

    def keep(self, ids: Sequence[int], state: State) -> None:
        """`state` holds the start of `ids`, and remains the caller's."""
        key = _key(ids[: state.length])
        if not key or len(key) + state.bytes > self._budget:
            return
        if not state.forgets:
            if any(other.startswith(key) for other in self._states):
                return
            for other in [other for other in self._states if key.startswith(other)]:
                self._drop(other)
        elif key in self._states:
            return
        self._states[key] = state.fork()
        self._use(key)
        self.bytes += len(key)
        for block in state.blocks():
            self.bytes += 0 if self._holders[id(block)] else len(block)
            self._holders[id(block)] += 1
        while self.bytes > self._budget or len(self._states) > MOST_STATES:
            self._drop(next(iter(self._states)))

    def shrink(self, room: int, running: Iterable[State] = ()) -> None:
        """Drops states until at most `room` bytes are held for them alone, and not for `running` ones too."""
        if self.bytes <= room:
            return
        sizes = {id(block): len(block) for state in running for block in state.blocks()}
        while self._states and self.bytes - sum(size for key, size in sizes.items() if key in self._holders) > room:
            self._drop(next(iter(self._states)))

    def _use(self, key: bytes) -> None:
        """A chat that goes on may yet be edited, so its earlier states count as used too.

        They are ordered so that a tight budget leaves gaps that grow with the distance from its end.
        """
        earlier = sorted((other for other in self._states if other != key and key.startswith(other)), key=len)
        spaced = [other for other in earlier if len(other) % (SPACING * _TOKEN_BYTES) == 0]
        # x & -x is the largest power of two that divides x.
        spaced.sort(key=lambda other: (len(other) & -len(other)) / (len(key) - len(other)))
        for used in (*spaced, *earlier[-1:], key):
            self._states.move_to_end(used)

    def _drop(self, key: bytes) -> None:
        self.bytes -= len(key)
        for block in self._states.pop(key).blocks():
            self._holders[id(block)] -= 1
            if not self._holders[id(block)]:
                del self._holders[id(block)]
                self.bytes -= len(block)


def _key(ids: Sequence[int]) -> bytes:
    return array("i", ids).tobytes()


def _shared(first: bytes, second: bytes) -> int:
    count = min(len(first), len(second)) // _TOKEN_BYTES
    differs = np.frombuffer(first, "i", count) != np.frombuffer(second, "i", count)
    return int(differs.argmax()) if differs.any() else count
