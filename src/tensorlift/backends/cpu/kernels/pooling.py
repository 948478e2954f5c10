"""Reduces each text's rows to one."""

from dataclasses import dataclass

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import maximum
from tensorlift.backends.cpu.kernels.spans import span_items
from tensorlift.backends.cpu.values import Float, Pointer, Variable
from tensorlift.specs.mixers import PoolOp


@dataclass(frozen=True)
class PoolKernel:
    op: PoolOp
    width: int
    stride: int

    @property
    def name(self) -> str:
        return f"pool_{self.op}"

    def emit(self, k: Kernel, segments: Pointer, y: Pointer, x: Pointer) -> None:
        """Each segment is a whole text. An item is one vector of its columns."""
        for span, item in span_items(k, segments, lambda _: k.index(ceil_div(self.width, k.lanes)), k.share):
            lanes = k.first_lanes(item * k.lanes, (self.width - item * k.lanes).min(k.lanes))
            first = span.first_row + (span.rows - 1 if self.op == "last" else 0)
            total, combine = Variable((x + first * self.stride)[lanes]), maximum if self.op == "amax" else Float.__add__
            for row in () if self.op in ("first", "last") else k.range(first + 1, first + span.rows):
                total.value = combine(total.value, (x + row * self.stride)[lanes])
            (y + span.number * self.width)[lanes] = total.value / (span.rows.to_float() if self.op == "mean" else 1.0)
