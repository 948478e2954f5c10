"""Choosing experts."""

import math
from dataclasses import dataclass
from typing import ClassVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.values import I32, I64, Float, Int, Pointer, Variable


def top_k(k: Kernel, row: Pointer, cols: int, count: int) -> Pointer:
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
            indices = top_k(k, row, self.source.size, self.count)
            for rank in k.range(self.count):
                y.cast("int32")[item * self.count + rank] = indices[rank].resized(I32)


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
