"""Any recurrence, from its sweeps. An item's state stays in the first-level cache for all of a pass's tokens."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import RowEmitter
from tensorlift.backends.cpu.kernels.ring import Ring
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.spans import span_items
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.plan.sweeps import AFTER, BEFORE, OUTPUT, SCRATCH, TOTAL, Access, Sweep, Sweeps

# So many vectors share each scalar that a step loads, and give the FMA units independent sums.
_STRIP_VECTORS = 4
# Of each operand, at most this many floats are asked for ahead. The CPU follows a longer run by itself.
_MOST_PREFETCHED = 256


@dataclass(frozen=True)
class ScanKernel:
    """The ring holds the operands that vary by token. `groups` says which run of each operand an item reads."""

    sweeps: Sweeps
    ring: Ring
    shared: tuple[tuple[str, Runs], ...]
    groups: tuple[tuple[str, tuple[int, ...]], ...]

    @property
    def name(self) -> str:
        return "scan" if self.sweeps.items > 1 else "serial_scan"

    def emit(
        self,
        k: Kernel,
        segments: Pointer,
        ring_offset: Int,
        states_offset: Int,
        y: Pointer,
        sources: Mapping[str, Pointer],
        vectors: Mapping[str, Pointer],
    ) -> None:
        sweeps = self.sweeps
        sizes = sweeps.state_floats, sweeps.scratch_floats, sweeps.output_floats
        unsettled, scratch, dropped = (k.scratch("float32", size) for size in sizes)
        for span, item in span_items(k, segments, lambda _: k.index(sweeps.items), k.balance):
            kept, end = span.recurrent + (states_offset + item * sweeps.state_floats), span.position + span.rows
            group = {name: k.pick(groups, item) for name, groups in self.groups}
            arrays = {name: runs.at(vectors[name], k.index(0), group[name]) for name, runs in self.shared}
            read = partial(self.ring.read, span.recurrent + ring_offset, span)
            with k.when(span.state_pos_in.equals(0)):
                for sweep in sweeps.first:
                    _emit_sweep(k, sweep, arrays | {AFTER: kept})
            for position in k.range(span.state_pos_in, end):
                row = span.first_row + position - span.position
                for name, runs in self.ring.parts:
                    arrays[name] = read(sources[name], name, position, group[name])
                    runs.at(sources[name], row + 2, group[name]).prefetch_all(min(runs.size, _MOST_PREFETCHED))
                before, after = ((position + step <= span.state_pos_out).select(kept, unsettled) for step in (0, 1))
                own = y + (row * sweeps.items + item) * sweeps.output_floats
                output = (position >= span.position).select(own, dropped)
                for sweep in sweeps.each_token:
                    _emit_sweep(k, sweep, arrays | {BEFORE: before, AFTER: after, SCRATCH: scratch, OUTPUT: output})


def _emit_sweep(k: Kernel, sweep: Sweep, arrays: Mapping[str, Pointer]) -> None:
    *outer, width = sweep.shape
    for number in k.range(math.prod(outer)) if outer else [k.index(0)]:
        indices = [number // math.prod(outer[axis + 1 :]) % size for axis, size in enumerate(outer)]
        for strip in _strips(k, width):
            _Strip(k, arrays, indices, strip).emit(sweep)


def _strips(k: Kernel, width: int) -> Iterator[list[Lanes]]:
    span = _STRIP_VECTORS * k.lanes
    whole = width // span * span
    for left in k.range(0, whole, span) if whole > span else range(0, whole, span):
        yield [Lanes(left + start) for start in range(0, span, k.lanes)]
    if rest := range(whole, width, k.lanes):
        yield [Lanes(start) if start + k.lanes <= width else k.first_lanes(start, width - start) for start in rest]


@dataclass
class _Strip:
    """A few neighbouring vectors of a sweep, through all of its depth."""

    k: Kernel
    arrays: Mapping[str, Pointer]
    indices: list[Int]
    columns: list[Lanes]

    def emit(self, sweep: Sweep) -> None:
        k = self.k
        totals = [Variable(k.vector(sweep.start)) for _ in self.columns]
        # Any store might change these, for all that LLVM knows.
        steady = {name: self._load(access, 0) for name, access in sweep.reads if not access.step}
        for step in k.range(sweep.depth) if sweep.depth > 1 else [k.index(0)]:
            loaded = steady | {name: self._load(access, step) for name, access in sweep.reads if access.step}
            for number, (lanes, total) in enumerate(zip(self.columns, totals, strict=True)):
                inputs = {name: vectors[number] for name, vectors in loaded.items()} | {TOTAL: total.value}
                *stored, total.value = RowEmitter(k, sweep.formula, inputs).outputs(lanes)
                if sweep.stored:
                    self._start(sweep.stored, step)[lanes] = stored[0] if stored else total.value
        for lanes, total in zip(self.columns, totals, strict=True):
            if sweep.folded:
                self._start(sweep.folded, 0)[lanes] = total.value

    def _start(self, access: Access, step: Index) -> Pointer:
        outer = sum(index * stride for index, stride in zip(self.indices, access.strides, strict=False))
        return self.arrays[access.array] + (outer + step * access.step + access.offset)

    def _load(self, access: Access, step: Index) -> list[Float]:
        k, start, stride = self.k, self._start(access, step), access.strides[-1]
        if stride == 0:
            return [start[0].splat()] * len(self.columns)
        if stride == 1:
            return [start[lanes] for lanes in self.columns]
        return [k.gather(start + x.start * stride, k.lane_numbers() * stride, x.mask) for x in self.columns]
