"""A formula over any views of its inputs. SwiGLU, RoPE, copies and generic maps all run here unless fused."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import compute
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.values import Float, Int, Lanes, Pointer
from tensorlift.plan.formula import Formula

# Shorter runs than this are gathered, so that they do not shorten the other inputs' vectors.
SHORTEST_RUN = 4


@dataclass(frozen=True)
class Access:
    """How each block of an operand is read. For "gather", `runs` has an entry per element, not per block.

    A "shuffled" block's elements lie at `offsets` from its run's start, and each pair of them near the one before it.
    """

    kind: Literal["contiguous", "repeated", "shuffled", "gather"]
    runs: Runs
    offsets: tuple[int, ...] = ()


@dataclass(frozen=True)
class MapKernel:
    """A row is cut into blocks, in each of which the output is contiguous."""

    formula: Formula
    block: int
    output: Runs
    inputs: tuple[Access, ...]

    @staticmethod
    def over(formula: Formula, output: tuple[int, np.ndarray], inputs: list[tuple[int, np.ndarray]]) -> "MapKernel":
        """Each operand is its row stride and its flat columns."""
        forms = [max((_run_length(columns, step), step) for step in (1, 0)) for _, columns in inputs]
        shortest = min(SHORTEST_RUN, output[1].size)
        lengths = [
            length if length >= shortest else _paired_length(columns)
            for (_, columns), (length, _) in zip(inputs, forms, strict=True)
        ]
        block = math.gcd(_run_length(output[1], 1), *(length for length in lengths if length >= shortest))

        def access(stride: int, columns: np.ndarray, length: int, step: int) -> Access:
            if length % block == 0:
                return Access("contiguous" if step else "repeated", Runs(stride, tuple(columns[::block].tolist())))
            if block % 2 or _paired_length(columns) % block:
                return Access("gather", Runs(stride, tuple(columns.tolist())))
            starts = columns.reshape(-1, block).min(1)
            return Access(
                "shuffled", Runs(stride, tuple(starts.tolist())), tuple((columns[:block] - starts[0]).tolist())
            )

        accesses = tuple(access(*operand, *form) for operand, form in zip(inputs, forms, strict=True))
        return MapKernel(formula, block, Runs(output[0], tuple(output[1][::block].tolist())), accesses)

    @property
    def name(self) -> str:
        return "map_gathering" if any(access.kind == "gather" for access in self.inputs) else "map"

    def emit(self, k: Kernel, rows: Int, y: Pointer, inputs: tuple[Pointer, ...]) -> None:
        blocks = len(self.output)
        for item in k.share(rows * blocks):
            row, block = item // blocks, item % blocks
            for lanes in k.vectors(self.block):
                values = [
                    self._read(k, *operand, row, block, lanes) for operand in zip(self.inputs, inputs, strict=True)
                ]
                self.output.at(y, row, block)[lanes] = compute(k, self.formula, values)

    def _read(self, k: Kernel, access: Access, base: Pointer, row: Int, block: Int, lanes: Lanes) -> Float:
        if access.kind == "gather":
            columns = (k.table(access.runs.starts) + block * self.block)[lanes]
            return k.gather(base + row * access.runs.stride, columns, lanes.mask)
        if access.kind == "shuffled":
            return self._shuffled(k, access.runs.at(base, row, block), access.offsets, lanes)
        if access.kind == "repeated":
            return access.runs.at(base, row, block)[0]
        if access.runs.stride:
            (access.runs.at(base, row + 1, block) + lanes.start).prefetch(level=2)
        return access.runs.at(base, row, block)[lanes]

    def _shuffled(self, k: Kernel, run: Pointer, offsets: tuple[int, ...], lanes: Lanes) -> Float:
        """Every vector has the first one's pattern. One load takes just the elements that it spans."""
        pattern = offsets[: k.lanes if lanes.mask is None else self.block % k.lanes]
        advance = offsets[2] - offsets[0] if len(offsets) > 2 else 0
        spanned = (run + lanes.start // 2 * advance).load(max(pattern) + 1)
        return spanned.shuffled([*pattern, *[0] * (k.lanes - len(pattern))])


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
