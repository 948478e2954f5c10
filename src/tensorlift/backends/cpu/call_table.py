"""An entry point's calls and the int64 slots of their arguments, as native code reads them."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import get_args

import numpy as np

from tensorlift.backends.arguments import flattened
from tensorlift.backends.cpu import jit
from tensorlift.backends.cpu.solo import SOLO_FUNCTION, Solo
from tensorlift.backends.cpu.team import CallList, NativeCall, Team
from tensorlift.backends.image import Argument, Entry, PassValue


class CallTable:
    def __init__(self, entry: Entry, library: jit.Library, memory: Mapping[str, np.ndarray]) -> None:
        """`memory` has the arena and the stored files."""
        bases = {kind: x.ctypes.data for kind, x in memory.items()}
        by_call = [flattened(call.arguments) for call in entry.calls]
        arguments = [argument for own in by_call for argument in own]
        self._library, self._arena = library, memory["arena"]
        self._unfilled = np.array([bases.get(x.kind, 0) + x.value for x in arguments], np.int64)
        self._arguments = self._unfilled.copy()
        kinds = np.array([argument.kind for argument in arguments])
        self._slots = {kind: np.flatnonzero(kinds == kind).tolist() for kind in (*get_args(PassValue), "arena")}
        self._values: dict[PassValue, int] = {}
        # After a pass NumPy's code has left the caches, so a few slots are quicker to fill without it.
        self._words, self._offsets = self._arguments.data, self._unfilled.data

        self._calls, first_slots = [], list(accumulate(map(len, by_call), initial=0))
        for call, slot in zip(entry.calls, first_slots, strict=False):
            weights = call.arguments.get("weights")
            file = weights.kind if isinstance(weights, Argument) and call.stream.items else "matrices"
            stream = bases[file] + call.stream.offset, call.stream.items, call.stream.item_bytes
            address = self._arguments.ctypes.data + 8 * slot
            self._calls.append(NativeCall(library[call.kernel], address, call.waits, *stream))
        self.schedule = CallList(self._calls)
        # For solo passes, which find a call's arguments by their first slot.
        self._solo_calls = self.schedule.calls.copy()
        self._solo_calls[:, 1] = first_slots[:-1]

    def fill(self, values: dict[PassValue, int]) -> None:
        for kind, value in values.items():
            if value != self._values.pop(kind, None):
                for slot in self._slots[kind]:
                    self._words[slot] = self._offsets[slot] + value
            self._values[kind] = value

    def run_solo(self, team: Team, passes: Mapping[PassValue, np.ndarray], arenas: list[int], stop: int) -> int:
        """Runs the passes in order until the word at `stop` is set, and returns how many have run."""
        sources, columns = np.zeros_like(self._unfilled), list(passes.values())
        values = np.column_stack([np.zeros_like(columns[0]), *columns]).astype(np.int64)
        for source, kind in [(-1, "arena"), *enumerate(passes, 1)]:
            sources[self._slots[kind]] = source
        arrays = {
            Solo.VALUES: values,
            Solo.ARENAS: np.array(arenas, np.int64) - self._arena.ctypes.data,
            Solo.CALLS: self._solo_calls,
            Solo.ARGUMENTS: self._unfilled,
            Solo.SOURCES: sources,
            Solo.SPARE: np.empty((team.threads, len(sources)), np.int64),
        }
        table = np.zeros(Solo.SLOTS, np.int64)
        table[list(arrays)] = [array.ctypes.data for array in arrays.values()]
        table[[Solo.PASSES, Solo.VALUE_COUNT]] = values.shape
        table[[Solo.STOP, Solo.ARGUMENT_COUNT]] = stop, len(sources)
        table[Solo.CALLS_END] = table[Solo.CALLS] + self._solo_calls.nbytes
        team.run(CallList([NativeCall(self._library[SOLO_FUNCTION], table.ctypes.data, waits=True)]))
        return int(table[Solo.NEXT])


class StepTable(CallTable):
    """Runs one step at a time, on some of a long text's rows."""

    def __init__(self, entry: Entry, library: jit.Library, memory: Mapping[str, np.ndarray], further_rows: int) -> None:
        super().__init__(entry, library, memory)
        arguments = [argument for call in entry.calls for argument in flattened(call.arguments)]
        self._unfilled += further_rows * np.array([x.growth for x in arguments], np.int64)
        self._strides = np.array([x.stride for x in arguments], np.int64)
        starts = [number for number, call in enumerate(entry.calls) if call.starts_step]
        self._steps = [CallList(self._calls[start:end]) for start, end in pairwise([*starts, len(self._calls)])]

    def run(self, team: Team, step: int, values: dict[PassValue, int], first_row: int) -> None:
        """On buffers that begin at this row."""
        self._arguments[:] = self._unfilled + first_row * self._strides
        for kind, value in values.items():
            self._arguments[self._slots[kind]] += value
        team.run(self._steps[step])
