"""An image bound to its machine code, weights and memory."""

from array import array
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain

import numpy as np

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.cpu import ceilings, jit, system
from tensorlift.backends.cpu.call_table import CallTable, StepTable
from tensorlift.backends.cpu.memory import HOST
from tensorlift.backends.cpu.solo import SOLO_FUNCTION
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.team import TEAM_FUNCTIONS, Team
from tensorlift.backends.image import SHORTLIST_CHUNK, Image, PassValue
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
        kernels |= {SOLO_FUNCTION} if image.encoding else set()
        self._library = jit.Library(code, {*TEAM_FUNCTIONS, *kernels})
        self.team = team if isinstance(team, Team) else Team(self._library, team, image.scratch_bytes)
        self.team.reserve(image.scratch_bytes)
        self._arena = system.zeroed_memory(image.arena_bytes)
        self._solo_arenas = [self._arena]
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
        memory = {"arena": self._arena, **self.stored}
        # Each is made at its first pass, since most processes run only one entry point.
        self.table = cache(lambda entry: CallTable(image.entries[entry], library, memory))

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

    def long_text(self, entry: str, rows: int) -> StepTable:
        """With an arena for so many rows, so that passes can run between its steps."""
        image, further = self._image, max(rows - self._image.max_rows, 0)
        arena = system.zeroed_memory(image.arena_bytes + further * image.arena_growth)
        return StepTable(image.entries[entry], self._library, {"arena": arena, **self.stored}, further)

    def launch_solo(self, entry: str, passes: Mapping[PassValue, np.ndarray], stop: int) -> int:
        """Returns how many of the passes have run."""
        while len(self._solo_arenas) < self.team.threads:
            self._solo_arenas.append(system.zeroed_memory(self._image.arena_bytes))
        return self.table(entry).run_solo(self.team, passes, [x.ctypes.data for x in self._solo_arenas], stop)

    def pass_rows(self, position: int, share: float) -> int:
        return min(max(self.rows_in_time(position, share), MIN_PASS_ROWS), self._image.max_rows)

    def rows_in_time(self, position: int, share: float) -> int:
        """How many the team computes in this share of the usual time."""
        per_row = 1 + self._cycles_per_row + position * self._cycles_per_key
        return int(share * PASS_CYCLES_PER_THREAD * self.team.threads / per_row)

    def to_host(self, values: np.ndarray) -> np.ndarray:
        return values

    def meters(self, dtypes: Sequence[str]) -> tuple[Meter, dict[str, Meter]]:
        threads = self.team.threads
        return ceilings.bandwidth(threads), {dtype: ceilings.arithmetic(threads, dtype) for dtype in dtypes}

    def listing(self, assembly: bool) -> str:
        return (jit.assembly if assembly else jit.optimised)(self._ir.tobytes().decode(), self._target)
