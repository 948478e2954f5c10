"""A formula over any views of its operands. Norms, softmax, SwiGLU, RoPE, copies and maps all run here unless fused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import RowEmitter, write_row
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.values import Float, Int, Lanes, Pointer
from tensorlift.plan.formula import Formula
from tensorlift.plan.steps import RowStep
from tensorlift.plan.views import ElementType, View

# Shorter runs than this are gathered, so that they do not shorten the other operands' vectors.
SHORTEST_RUN = 4


@dataclass(frozen=True)
class Access:
    """How each block of an operand is read. For "gather", `runs` has an entry per element, not per block.

    A "shuffled" block's elements lie at `offsets` from its run's start, and each pair of them near the one before it.
    """

    kind: Literal["contiguous", "repeated", "shuffled", "gather"]
    runs: Runs
    dtype: ElementType
    offsets: tuple[int, ...] = ()

    @staticmethod
    def of(view: View, block: int) -> "Access":
        columns, dtype = _stored_columns(view), view.buffer.dtype

        def runs(starts: np.ndarray) -> Runs:
            return Runs(view.stride, tuple(starts.tolist()), block)

        length, step = _longest_run(columns)
        if length % block == 0:
            return Access("contiguous" if step else "repeated", runs(columns[::block]), dtype)
        if block % 2 or _paired_length(columns) % block:
            return Access("gather", runs(columns), dtype)
        starts = columns.reshape(-1, block).min(1)
        return Access("shuffled", runs(starts), dtype, tuple((columns[:block] - starts[0]).tolist()))

    def read(self, base: Pointer, row: Int, block: Int, lanes: Lanes) -> Float:
        word = self._load(base, row, block, lanes)
        return word.bits().to_float() if self.dtype == "int32" else word

    def _load(self, base: Pointer, row: Int, block: Int, lanes: Lanes) -> Float:
        k, runs = base.k, self.runs
        if self.kind == "gather":
            columns = (k.table(runs.starts) + block * runs.size)[lanes]
            return k.gather(base + row * runs.stride, columns, lanes.mask)
        if self.kind == "shuffled":
            return self._shuffled(runs.at(base, row, block), lanes)
        if self.kind == "repeated":
            return runs.at(base, row, block)[0]
        if runs.stride:
            (runs.at(base, row + 1, block) + lanes.start).prefetch(level=2)
        return runs.at(base, row, block)[lanes]

    def _shuffled(self, run: Pointer, lanes: Lanes) -> Float:
        """Every vector has the first one's pattern. One load takes just the elements that it spans."""
        k, offsets = run.k, self.offsets
        pattern = offsets[: k.lanes if lanes.mask is None else len(offsets) % k.lanes]
        advance = offsets[2] - offsets[0] if len(offsets) > 2 else 0
        spanned = (run + lanes.start // 2 * advance).load(max(pattern) + 1)
        return spanned.shuffled([*pattern, *[0] * (k.lanes - len(pattern))])


@dataclass(frozen=True)
class RowKernel:
    """A token's row is cut into blocks, in each of which the output is contiguous. A fold runs over a block."""

    formula: Formula
    block: int
    output: Runs
    output_type: ElementType
    operands: tuple[tuple[str, Access], ...]

    @staticmethod
    def of(step: RowStep) -> "RowKernel":
        block = step.cols or _common_block(step.output, step.inputs)
        output = Runs.of(step.output, 1 if step.formula.is_fold else block)
        operands = tuple((name, Access.of(view, block)) for name, view in step.operands.items())
        return RowKernel(step.formula, block, output, step.output.buffer.dtype, operands)

    @property
    def name(self) -> str:
        return self.formula.name + "_gathering" * any(access.kind == "gather" for _, access in self.operands)

    def emit(self, k: Kernel, rows: Int, y: Pointer, operands: Mapping[str, Pointer]) -> None:
        for item in k.share(rows * len(self.output)):
            row, block = item // len(self.output), item % len(self.output)
            inputs = {name: partial(access.read, operands[name], row, block) for name, access in self.operands}
            target = self.output.at(y, row, block)
            if self.output_type == "float32":
                write_row(k, target, self.formula, inputs, self.block)
                continue
            for lanes in k.vectors(self.block):
                index = RowEmitter(k, self.formula, inputs)(lanes)
                # A clamp lets NaN through, which would turn into any index.
                target.cast("int32")[lanes] = index.differs(index).select(0.0, index).to_int()


def _common_block(output: View, operands: list[View]) -> int:
    shortest, lengths = min(SHORTEST_RUN, output.size), []
    for columns in map(_stored_columns, operands):
        length, _ = _longest_run(columns)
        lengths.append(length if length >= shortest else _paired_length(columns))
    return math.gcd(_run_length(output.columns.ravel(), 1), *(length for length in lengths if length >= shortest))


def _stored_columns(view: View) -> np.ndarray:
    """A shared view is stored contiguously."""
    return np.arange(view.size) if view.is_shared else view.columns.ravel()


def _longest_run(columns: np.ndarray) -> tuple[int, int]:
    """Its length, and whether it advances by 1 or stays in place."""
    return max((_run_length(columns, step), step) for step in (1, 0))


def _paired_length(columns: np.ndarray) -> int:
    """The greatest even length that cuts the columns into runs of evenly spaced pairs, all alike, or else 1.

    Interleaved RoPE reads such runs: each element's neighbour, each angle twice, or every other element.
    """
    if columns.size % 2 or columns.size < 4:
        return 1
    first, second = columns.reshape(-1, 2).T
    gaps, advance = second - first, int(first[1] - first[0])
    if (gaps != gaps[0]).any() or abs(gaps[0]) > 2 or not 0 < advance <= 4:
        return 1
    return 2 * _run_length(first, advance)


def _run_length(columns: np.ndarray, step: int) -> int:
    """The greatest length that cuts the columns into runs which each advance by `step`."""
    breaks = np.flatnonzero(np.diff(columns) != step) + 1
    return int(np.gcd.reduce(breaks, initial=columns.size))
