"""Any recurrence, from its sweeps. An item's state stays in the first-level cache for all of a pass's tokens."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import RowEmitter
from tensorlift.backends.cpu.kernels.maths import maximum
from tensorlift.backends.cpu.kernels.ring import Ring
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.spans import Span, span_items
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.plan.sweeps import AFTER, BEFORE, OUTPUT, SCRATCH, TOTAL, Access, Sweep, Sweeps

# So many vectors share each scalar that a step loads, and give the FMA units independent sums.
_STRIP_VECTORS = 4
# A sum waits for its last addition, so a fold that does little else keeps this many: two units for four cycles.
_INDEPENDENT_SUMS = 8
# Of each operand, at most this many floats are asked for ahead. The CPU follows a longer run by itself.
_MOST_PREFETCHED = 256


@dataclass(frozen=True)
class ScanKernel:
    """The ring holds the operands that a replay needs, and the others are `direct`.

    `groups` says which run of each operand an item reads.
    """

    sweeps: Sweeps
    ring: Ring
    direct: tuple[tuple[str, Runs], ...]
    groups: tuple[tuple[str, tuple[int, ...]], ...]

    @property
    def name(self) -> str:
        return "scan" if self.sweeps.items > 1 else "serial_scan"

    @property
    def state_floats(self) -> int:
        return self.sweeps.items * self.sweeps.state_floats

    def emit(
        self,
        k: Kernel,
        segments: Pointer,
        ring_offset: Int,
        states_offset: Int,
        y: Pointer,
        sources: Mapping[str, Pointer],
        direct: Mapping[str, Pointer],
    ) -> None:
        for _ in self.items(k, segments, ring_offset, states_offset, y, sources, direct):
            pass

    def items(
        self,
        k: Kernel,
        segments: Pointer,
        ring_offset: Int,
        states_offset: Int,
        y: Pointer,
        sources: Mapping[str, Pointer],
        direct: Mapping[str, Pointer],
    ) -> Iterator[tuple[Span, Int, Pointer]]:
        """Takes each through the tokens that it lags behind, and through the pass's unless they are a preview.

        It is then yielded with its state.
        """
        sweeps, bases = self.sweeps, {**sources, **direct}
        sizes = sweeps.state_floats, sweeps.scratch_floats, sweeps.output_floats
        unsettled, scratch, dropped = (k.scratch("float32", size) for size in sizes)
        for span, item in span_items(k, segments, lambda _: k.index(sweeps.items), k.balance):
            kept = span.recurrent + (states_offset + item * sweeps.state_floats)
            end, group = (
                span.position + span.previews.select(0, span.rows),
                {x: k.pick(of, item) for x, of in self.groups},
            )
            with k.when(span.state_pos_in.equals(0)):
                for sweep in sweeps.first:
                    _emit_sweep(k, sweep, self._direct(direct, group, span.first_row) | {AFTER: kept})
            for position in k.range(span.state_pos_in, end):
                # A replayed token has lost what only its output reads, and that output is dropped.
                row = span.first_row + (position - span.position).max(0)
                arrays = self._direct(direct, group, row)
                for name, _ in self.ring.parts:
                    arrays[name] = self.ring.read(
                        span.recurrent + ring_offset, span, bases[name], name, position, group[name]
                    )
                for name, runs in (*self.ring.parts, *self.direct):
                    runs.at(bases[name], row + 2, group[name]).prefetch_all(
                        min(runs.size, runs.stride, _MOST_PREFETCHED)
                    )
                before, after = ((position + step <= span.state_pos_out).select(kept, unsettled) for step in (0, 1))
                own, coming = (y + ((row + n) * sweeps.items + item) * sweeps.output_floats for n in (0, 2))
                # Stores finish in order, so one that missed the cache would hold up those of the state.
                coming.prefetch_all(min(sweeps.output_floats, _MOST_PREFETCHED))
                output = (position >= span.position).select(own, dropped)
                for sweep in sweeps.each_token:
                    _emit_sweep(k, sweep, arrays | {BEFORE: before, AFTER: after, SCRATCH: scratch, OUTPUT: output})
            yield span, item, (end <= span.state_pos_out).select(kept, unsettled)

    def _direct(self, bases: Mapping[str, Pointer], group: Mapping[str, Int], row: Int) -> dict[str, Pointer]:
        return {name: runs.at(bases[name], row, group[name]) for name, runs in self.direct}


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
    if whole < width:
        yield k.unrolled_vectors(whole, width)


@dataclass
class _Strip:
    """A few neighbouring vectors of a sweep, through all of its depth."""

    k: Kernel
    arrays: Mapping[str, Pointer]
    indices: list[Int]
    columns: list[Lanes]

    def emit(self, sweep: Sweep) -> None:
        k = self.k
        sums = (_INDEPENDENT_SUMS // 2 if sweep.stored else _INDEPENDENT_SUMS) if sweep.folded else 0
        ways = math.gcd(max(1, sums // len(self.columns)), sweep.depth)
        totals = [[Variable(k.vector(sweep.start)) for _ in self.columns] for _ in range(ways)]
        # Any store might change these, for all that LLVM knows.
        steady = {name: self._load(access, 0) for name, access in sweep.reads if not access.step}
        for first in k.range(0, sweep.depth, ways) if sweep.depth > ways else [k.index(0)]:
            for way, own in enumerate(totals):
                self._step(sweep, first + way, steady, own)
        for lanes, *parts in zip(self.columns, *totals, strict=True):
            if sweep.folded:
                combine = Float.__add__ if sweep.start == 0 else maximum
                self._start(sweep.folded, 0)[lanes] = reduce(combine, (part.value for part in parts))

    def _step(self, sweep: Sweep, step: Int, steady: dict[str, list[Float]], totals: list[Variable[Float]]) -> None:
        loaded = steady | {name: self._load(access, step) for name, access in sweep.reads if access.step}
        for number, (lanes, total) in enumerate(zip(self.columns, totals, strict=True)):
            inputs = {name: vectors[number] for name, vectors in loaded.items()} | {TOTAL: total.value}
            outputs = RowEmitter(self.k, sweep.formula, inputs).outputs(lanes)
            if sweep.stored:
                self._start(sweep.stored, step)[lanes] = outputs[0]
            if sweep.folded:
                total.value = outputs[-1]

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
