"""Norms, softmax and folds along a row."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import exp, maximum
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.values import Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.plan.steps import RowOp


def row_sum(k: Kernel, cols: Index, term: Callable[[Lanes], Float]) -> Float:
    # Four sums in turn hide the latency of an addition.
    totals, span = [Variable(k.vector(0.0)) for _ in range(4)], 4 * k.lanes
    whole = cols // span * span
    for start in k.range(0, whole, span) if isinstance(whole, Int) or whole else ():
        for number, total in enumerate(totals):
            total.value += term(Lanes(start + number * k.lanes))
    if isinstance(cols, Int):
        for lanes in k.vectors(cols - whole):
            totals[0].value += lanes.only(term(Lanes(whole + lanes.start, lanes.mask)), 0.0)
    else:
        for total, rest in zip(totals, range(cols - cols % span, cols, k.lanes), strict=False):
            lanes = Lanes(rest) if rest + k.lanes <= cols else k.first_lanes(rest, cols - rest)
            total.value += lanes.only(term(lanes), 0.0)
    return ((totals[0].value + totals[1].value) + (totals[2].value + totals[3].value)).across(Float.__add__)


def row_max(k: Kernel, cols: Index, x: Pointer) -> Float:
    peak = Variable(k.vector(-math.inf))
    for lanes in k.vectors(cols):
        peak.value = maximum(peak.value, lanes.only(x[lanes], -math.inf))
    return peak.value.across(maximum)


def normalised(
    k: Kernel, op: RowOp, x: Pointer, weight: Pointer | None, bias: Pointer | None
) -> Callable[[Lanes], Float]:
    """Takes a row's moments, and returns what gives its normalised values."""
    mean = row_sum(k, op.cols, x.__getitem__) / op.cols if op.kind == "layer" else None

    def centred(lanes: Lanes) -> Float:
        return x[lanes] if mean is None else x[lanes] - mean

    squares = row_sum(k, op.cols, lambda lanes: centred(lanes) * centred(lanes))
    scale = 1.0 / ((squares if op.kind == "l2" else squares / op.cols) + op.eps).sqrt()

    def values(lanes: Lanes) -> Float:
        value = centred(lanes) * scale
        value = value * weight[lanes] if weight else value
        return value + bias[lanes] if bias else value

    return values


def softmax(k: Kernel, cols: Index, y: Pointer, x: Pointer) -> None:
    """A 16-bit y cannot hold the weights between the two passes, so they are computed again."""
    peak, holds = row_max(k, cols, x), y.dtype == "float32"

    def weights(lanes: Lanes) -> Float:
        value = exp(x[lanes] - peak)
        if holds:
            y[lanes] = value
        return value

    total = row_sum(k, cols, weights)
    for lanes in k.vectors(cols):
        y[lanes] = (y[lanes] if holds else weights(lanes)) / total


@dataclass(frozen=True)
class RowKernel:
    op: RowOp
    source: Runs

    @property
    def name(self) -> str:
        kind = self.op.kind
        return f"{kind}_norm" if kind in ("l2", "rms", "layer") else kind if kind == "softmax" else f"row_{kind}"

    def emit(
        self, k: Kernel, rows: Int, y: Pointer, x: Pointer, norm_weight: Pointer | None, norm_bias: Pointer | None
    ) -> None:
        cols, groups = self.op.cols, len(self.source)
        for item in k.share(rows * groups):
            group = self.source.at(x, item // groups, item % groups)
            match self.op.kind:
                case "sum":
                    y[item] = row_sum(k, cols, group.__getitem__)
                case "amax":
                    y[item] = row_max(k, cols, group)
                case "softmax":
                    softmax(k, cols, y + item * cols, group)
                case _:
                    values = normalised(k, self.op, group, norm_weight, norm_bias)
                    for lanes in k.vectors(cols):
                        (y + item * cols)[lanes] = values(lanes)
