"""An image bound to its machine code, weights and memory."""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, cached_property
from itertools import chain, pairwise
from typing import get_args

import numpy as np

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.arguments import flattened
from tensorlift.backends.cpu import ceilings, jit, system
from tensorlift.backends.cpu.memory import HOST
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.team import TEAM_FUNCTIONS, CallList, NativeCall, Team
from tensorlift.backends.image import SHORTLIST_CHUNK, Argument, Entry, Image, PassValue
from tensorlift.backends.protocol import Meter, Pass

# A pass cannot be interrupted, so each is kept to about a second of one core's work per thread...
PASS_CYCLES_PER_THREAD = 3e9
# ...unless that is too few rows to pay for reading the weights.
MIN_PASS_ROWS = 48


class CpuExecutable:
    memory, draw_rows = HOST, None

    def __init__(
        self,
        image: Image,
        code: bytes,
        ir: np.ndarray,
        stored: Mapping[str, np.ndarray],
        target: Target,
        team: Team | int,
    ) -> None:
        """`team` is a number of threads, or another image's team. Two teams would spin on each other's cores."""
        self._image, self._ir, self._target = image, ir, target
        kernels = {call.kernel for entry in image.entries.values() for call in entry.calls}
        self._library = jit.Library(code, {*TEAM_FUNCTIONS, *kernels})
        self.team = team if isinstance(team, Team) else Team(self._library, team, image.scratch_bytes)
        self.team.reserve(image.scratch_bytes)
        self._arena = system.zeroed_memory(image.arena_bytes)
        self._whole_head = np.ones(ceil_div(image.vocabulary, SHORTLIST_CHUNK), bool)
        self._whole_address = self._whole_head.ctypes.data
        self.stored: dict[str, np.ndarray] = {}
        self.replace_stored(stored)
        costs = [call.cost for call in image.calls if call.space == "tokens"]
        rates = {dtype: target.unit(dtype).operations_per_cycle for dtype in {cost.dtype for cost in costs}}
        self._cycles_per_row = sum(cost.operations / rates[cost.dtype] for cost in costs)
        self._cycles_per_key = sum(cost.operations_per_key / rates[cost.dtype] for cost in costs)

    def replace_stored(self, stored: Mapping[str, np.ndarray]) -> None:
        self.stored = self.stored | dict(stored)
        image, library = self._image, self._library
        bases = {kind: memory.ctypes.data for kind, memory in {"arena": self._arena, **self.stored}.items()}
        # Each is made at its first pass, since most processes run only one entry point.
        self.table = cache(lambda entry: _CallTable(image.entries[entry], library, bases))

    def run(self, entry: str, batch: Pass, profile: np.ndarray | None) -> np.ndarray:
        segments = array("q", chain([len(batch.segments)], *batch.segments))
        scored = len(batch.wanted_rows) - batch.unscored
        output = np.empty((scored, self._image.entries[entry].width), np.float32)
        if batch.shortlist is not None:
            output.fill(-np.inf)
        values: dict[PassValue, int] = {
            "tokens": len(batch.ids),
            "wanted": len(batch.wanted_rows),
            "ids": batch.ids.buffer_info()[0],
            "positions": batch.positions.buffer_info()[0],
            "wanted_rows": batch.wanted_rows.buffer_info()[0],
            "segments": segments.buffer_info()[0],
            "output": output.ctypes.data,
            "shortlist": self._whole_address if batch.shortlist is None else batch.shortlist.ctypes.data,
        }
        if batch.hidden_in is not None:
            values["hidden_in"] = batch.hidden_in.ctypes.data
        if batch.hidden_out is not None:
            values["hidden_out"], values["scored"] = batch.hidden_out.ctypes.data, scored
        self.launch(entry, values, profile)
        return output

    def launch(self, entry: str, values: dict[PassValue, int], profile: np.ndarray | None) -> None:
        table = self.table(entry)
        table.fill(values)
        self.team.run(table.schedule, profile)

    def launch_step(self, entry: str, step: int, values: dict[PassValue, int], first_row: int) -> None:
        """Runs one step alone, on buffers that begin at this row."""
        table = self.table(entry)
        table.fill(values)
        with table.starting_at(first_row):
            self.team.run(table.steps[step])

    def pass_rows(self, position: int, share: float) -> int:
        per_row = 1 + self._cycles_per_row + position * self._cycles_per_key
        rows = int(share * PASS_CYCLES_PER_THREAD * self.team.threads / per_row)
        return min(max(rows, MIN_PASS_ROWS), self._image.max_rows)

    def to_host(self, values: np.ndarray) -> np.ndarray:
        return values

    def meters(self, dtypes: Sequence[str]) -> tuple[Meter, dict[str, Meter]]:
        threads = self.team.threads
        return ceilings.bandwidth(threads), {dtype: ceilings.arithmetic(threads, dtype) for dtype in dtypes}

    def listing(self, assembly: bool) -> str:
        return (jit.assembly if assembly else jit.optimised)(self._ir.tobytes().decode(), self._target)


class _CallTable:
    """An entry point's calls and the int64 slots of their arguments, as native code reads them."""

    def __init__(self, entry: Entry, library: jit.Library, bases: Mapping[str, int]) -> None:
        by_call = [flattened(call.arguments) for call in entry.calls]
        arguments = [argument for own in by_call for argument in own]
        self._arguments = np.array([bases.get(x.kind, 0) + x.value for x in arguments], np.int64)
        kinds = np.array([argument.kind for argument in arguments])
        self._offsets, self._strides = self._arguments.copy(), np.array([x.stride for x in arguments], np.int64)
        self._slots = {kind: np.flatnonzero(kinds == kind) for kind in get_args(PassValue)}
        self._values: dict[PassValue, int] = {}

        calls, address = [], self._arguments.ctypes.data
        for call, own in zip(entry.calls, by_call, strict=True):
            weights = call.arguments.get("weights")
            file = weights.kind if isinstance(weights, Argument) and call.stream.items else "matrices"
            stream = bases[file] + call.stream.offset, call.stream.items, call.stream.item_bytes
            calls.append(NativeCall(library[call.kernel], address, call.waits, *stream))
            address += 8 * len(own)
        self.schedule, self._calls = CallList(calls), calls
        self._step_starts = [number for number, call in enumerate(entry.calls) if call.starts_step]

    @cached_property
    def steps(self) -> list[CallList]:
        return [CallList(self._calls[start:end]) for start, end in pairwise([*self._step_starts, len(self._calls)])]

    def fill(self, values: dict[PassValue, int]) -> None:
        for kind, value in values.items():
            if value != self._values.pop(kind, None):
                slots = self._slots[kind]
                self._arguments[slots] = self._offsets[slots] + value if kind == "marks" else value
            self._values[kind] = value

    @contextmanager
    def starting_at(self, row: int) -> Iterator[None]:
        unmoved = self._arguments.copy()
        try:
            self._arguments += row * self._strides
            yield
        finally:
            self._arguments[:] = unmoved
