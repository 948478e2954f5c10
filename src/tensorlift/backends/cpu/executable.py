"""An image bound to its machine code, weights and memory."""

from collections import defaultdict

import numpy as np

from tensorlift.backends.cpu import system
from tensorlift.backends.cpu.jit import Library
from tensorlift.backends.cpu.team import TEAM_FUNCTIONS, NativeCall, Schedule, Team
from tensorlift.backends.image import Image, PassValue


class Executable:
    """The caller fills `ids` and `positions`, and has checked whatever it passes to `run`."""

    def __init__(self, image: Image, code: bytes, weights: np.ndarray, threads: int) -> None:
        library = Library(code, {*TEAM_FUNCTIONS, *(call.kernel for call in image.calls)})
        self.team = Team(library, threads, image.scratch_bytes)
        self._weights, self._arena = weights, system.zeroed_memory(image.arena_bytes)
        self.ids, self.positions = (
            self._arena[offset:].view(np.float32)[: image.max_rows].data
            for offset in (image.ids_offset, image.positions_offset)
        )

        bases = {"integer": 0, "arena": self._arena.ctypes.data, "weights": weights.ctypes.data}
        arguments = [argument for call in image.calls for argument in call.arguments]
        self._arguments = np.array([bases.get(x.kind, 0) + x.value for x in arguments], np.int64)
        slots = defaultdict(list)
        for slot, argument in enumerate(arguments):
            slots[argument.kind].append(slot)
        self._slots = defaultdict(lambda: np.arange(0), {kind: np.array(found) for kind, found in slots.items()})
        self._values: dict[PassValue, int] = {}

        calls, address = [], self._arguments.ctypes.data
        for call in image.calls:
            stream = bases["weights"] + call.stream.offset, call.stream.items, call.stream.item_bytes
            calls.append(NativeCall(library[call.kernel], address, call.waits, *stream))
            address += 8 * len(call.arguments)
        self._schedule = Schedule(calls)

    def run(self, values: dict[PassValue, int], profile: np.ndarray | None = None) -> None:
        for kind, value in values.items():
            if value != self._values.pop(kind, None):
                self._arguments[self._slots[kind]] = value
            self._values[kind] = value
        self.team.run(self._schedule, profile)
