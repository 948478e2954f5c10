"""Choosing experts."""

import math
from dataclasses import dataclass
from typing import ClassVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.rows import Runs
from tensorlift.backends.cpu.values import Float, Int, Pointer, Variable


@dataclass(frozen=True)
class TopKKernel:
    """An insertion sort that keeps k entries. Whatever x holds, it writes k different indices below `cols`."""

    name: ClassVar[str] = "top_k"

    source: Runs
    cols: int
    count: int

    def emit(self, k: Kernel, rows: Int, y: Pointer, x: Pointer) -> None:
        # One more slot takes whichever entry falls off the end.
        values, indices = (k.scratch("float32", self.count + 1) for _ in range(2))
        for item in k.share(rows * len(self.source)):
            row = self.source.at(x, item // len(self.source), item % len(self.source))
            for column in k.range(self.cols):
                self._insert(k, values, indices, row[column].differs(row[column]).select(math.inf, row[column]), column)
            for rank in k.range(self.count):
                y[item * self.count + rank] = indices[rank]

    def _insert(self, k: Kernel, values: Pointer, indices: Pointer, value: Float, column: Int) -> None:
        slot = Variable(column.min(self.count))
        for _ in k.loop_while(lambda: (slot.value > 0) & (values[(slot.value - 1).max(0)] < value)):
            values[slot.value], indices[slot.value] = values[slot.value - 1], indices[slot.value - 1]
            slot.value -= 1
        values[slot.value], indices[slot.value] = value, column.to_float()


@dataclass(frozen=True)
class GatherKernel:
    name: ClassVar[str] = "gather"

    source: Runs
    indices: Runs
    count: int

    def emit(self, k: Kernel, rows: Int, y: Pointer, x: Pointer, indices: Pointer) -> None:
        for item in k.share(rows * len(self.source)):
            at = item // len(self.source), item % len(self.source)
            for rank in k.range(self.count):
                y[item * self.count + rank] = self.source.at(x, *at)[self.indices.at(indices, *at)[rank].to_int()]
