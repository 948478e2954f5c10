"""Choosing experts."""

import math
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import row_sum, write_row
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.spans import Span, spans
from tensorlift.backends.cpu.values import I32, I64, Float, Int, Lanes, Pointer, Variable
from tensorlift.plan.rows import SOFTMAX


def _top_k(k: Kernel, row: Pointer, cols: int, count: int) -> Pointer:
    """An insertion sort that keeps k entries. Whatever the row holds, it gives k different indices below `cols`."""
    # One more slot takes whichever entry falls off the end.
    values, indices = k.scratch("float32", count + 1), k.scratch("int64", count + 1)

    def insert(value: Float, column: Int) -> None:
        slot = Variable(column.min(count))
        for _ in k.loop_while(lambda: (slot.value > 0) & (values[(slot.value - 1).max(0)] < value)):
            values[slot.value], indices[slot.value] = values[slot.value - 1], indices[slot.value - 1]
            slot.value -= 1
        values[slot.value], indices[slot.value] = value, column

    for column in k.range(cols):
        insert(row[column].differs(row[column]).select(math.inf, row[column]), column)
    return indices


@dataclass(frozen=True)
class TopKKernel:
    name: ClassVar[str] = "top_k"

    source: Runs
    count: int

    def emit(self, k: Kernel, rows: Int, y: Pointer, x: Pointer) -> None:
        for item in k.share(rows * len(self.source)):
            row = self.source.at(x, item // len(self.source), item % len(self.source))
            indices = _top_k(k, row, self.source.size, self.count)
            for rank in k.range(self.count):
                y.cast("int32")[item * self.count + rank] = indices[rank].resized(I32)


@dataclass(frozen=True)
class CoresetKernel:
    """Every thread finds a block's coreset for itself, and then masks its share of the rows."""

    name: ClassVar[str] = "coreset"

    source: Runs
    count: int
    top_p: float

    @property
    def experts(self) -> int:
        return self.source.size

    def emit(self, k: Kernel, segment_count: Int, segments: Pointer, y: Pointer, x: Pointer) -> None:
        left_out = k.scratch("float32", self.experts)
        for span in spans(k, segment_count, segments):
            for lanes in k.vectors(self.experts):
                left_out[lanes] = 0.0
            with k.when(span.previews):
                self._choose(k, self._masses(k, span, x), left_out)
            for token in k.share(span.rows):
                row = span.first_row + token
                for lanes in k.vectors(self.experts):
                    logits = self.source.at(x, row, k.index(0))[lanes]
                    (y + row * self.experts)[lanes] = (left_out[lanes] > 0.0).select(-math.inf, logits)

    def _masses(self, k: Kernel, span: Span, x: Pointer) -> Pointer:
        masses, p = (k.scratch("float32", self.experts) for _ in range(2))
        for lanes in k.vectors(self.experts):
            masses[lanes] = 0.0
        for row in k.range(span.first_row, span.first_row + span.rows):
            write_row(k, p, SOFTMAX, {"x": self.source.at(x, row, k.index(0))}, self.experts)
            chosen = _top_k(k, p, self.experts, self.count)
            for rank in k.range(self.count):
                masses[chosen[rank]] += p[chosen[rank]]
        return masses

    def _choose(self, k: Kernel, masses: Pointer, left_out: Pointer) -> None:
        """Without sorting: an expert is left out if those that precede it hold enough."""

        def preceding(expert: Int, lanes: Lanes) -> Float:
            is_earlier = k.lane_numbers() < (expert - lanes.start).resized(I32)
            precedes = (masses[lanes] > masses[expert]) | (masses[lanes].equals(masses[expert]) & is_earlier)
            return precedes.select(masses[lanes], 0.0)

        enough = row_sum(k, self.experts, masses.__getitem__) * self.top_p
        for expert in k.range(self.experts):
            before = row_sum(k, self.experts, partial(preceding, expert))
            left_out[expert] = ((before > 0.0) & (before >= enough)).to_float()


@dataclass(frozen=True)
class GatherKernel:
    name: ClassVar[str] = "gather"

    source: Runs
    indices: Runs

    def emit(self, k: Kernel, rows: Int, y: Pointer, x: Pointer, indices: Pointer) -> None:
        for item in k.share(rows * len(self.source)):
            at = item // len(self.source), item % len(self.source)
            source, chosen = self.source.at(x, *at), self.indices.at(indices.cast("int32"), *at)
            for rank in k.range(self.indices.size):
                y[item * self.indices.size + rank] = source[chosen[rank].resized(I64)]
