"""Flash attention between a block of tokens that a thread holds and the blocks that stream past it.

The held tokens lie across the lanes of every matrix here, so a softmax over the streamed ones sums no lanes. Lanes and
rows past a block's tokens hold leftovers, which reach no result.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorlift.arithmetic import round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.factors import Depths, unit_for
from tensorlift.backends.cpu.kernels.maths import exp2
from tensorlift.backends.cpu.kernels.matrices import Factors, tile, transpose
from tensorlift.backends.cpu.kernels.page_softmax import BITS_PER_NAT
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.values import I32, Bool, Float, Index, Int, Lanes, Pointer, Variable

# Whole panels and whole tiles on every target.
HELD, STREAMED = 64, 96
# The peak of no scores. A mask may hold this very number, so scores stay in nats until their peak is taken off.
LOWEST = float(np.finfo(np.float32).min)


class Block(NamedTuple):
    """One head of neighbouring tokens, with a row for each."""

    rows: Matrix
    length: Int
    is_cold: Bool | None = None  # whether the next block is likely to have left the caches


class Held:
    """Each method that returns a matrix sets memory aside for it once, where the kernel is emitted."""

    def __init__(self, k: Kernel, length: Int, size: int, dtype: str) -> None:
        self.k, self.length, self.dtype, self._size = k, length, dtype, size
        self._unit = unit_for(k, dtype)
        self._head = Depths(k.index(0), k.index(size), self._unit)
        # Heads are rarely a multiple of 12, and 8 rows of sums are enough to keep the unit busy.
        self._height = 8 if self._unit.height == 12 else self._unit.height
        # Whole tiles, vectors and instructions, whether the head's size is a product's rows or its depth.
        self._padded_size = round_up(round_up(size, self._height), max(k.lanes, self._unit.steps))
        self._strip = Matrix.scratch(k, max(HELD, STREAMED), self._padded_size)

    def panels(self) -> Iterator[list[Lanes]]:
        k = self.k
        for left in k.range(0, self.length, self._unit.width):
            yield [Lanes(left + start) for start in range(0, self._unit.width, k.lanes)]

    def vectors(self) -> Iterator[Lanes]:
        for panel in self.panels():
            yield from panel

    def numbers(self, source: Pointer) -> Pointer:
        """One for each token, in memory that whole panels may be read from."""
        copy = self.k.scratch("float32", HELD)
        for lanes in self.k.vectors(self.length):
            copy[lanes] = source[lanes]
        return copy

    def filled(self, value: float) -> Pointer:
        numbers = self.k.scratch("float32", HELD)
        for lanes in self.vectors():
            numbers[lanes] = value
        return numbers

    def load(self, rows: Matrix) -> Matrix:
        """[steps, held]"""
        held = Matrix.scratch(self.k, self._padded_size, HELD)
        self._stage(Block(rows, self.length))
        transpose(self.k, held, self._strip, self.length, self._head.steps)
        return self._head.as_right(self.k, held, self.length)

    def dots(self, held: Matrix, streamed: Block, scale: Float | float = 1.0) -> Matrix:
        """[streamed, held]"""
        dots = Matrix.scratch(self.k, STREAMED, HELD)
        self._stage(streamed)
        left = self._head.as_left(self.k, self._strip, streamed.length, STREAMED, self._padded_size)
        for row, lanes, total in self._product(self._head, left, streamed.length, held):
            dots.row(row)[lanes] = total * scale
        return dots

    def sums(self) -> Matrix:
        """Zeros [size, held]."""
        k = self.k
        sums = Matrix.scratch(k, self._padded_size, HELD)
        for row in k.range(self._padded_size):
            for lanes in self.vectors():
                sums.row(row)[lanes] = 0.0
        return sums

    def add(self, sums: Matrix, weights: Matrix, streamed: Block, kept: Pointer | None = None) -> None:
        """sums = kept·sums + the streamed tokens, weighted. This uses up `weights` [streamed, held]."""
        k, depths = self.k, Depths(self.k.index(0), streamed.length, self._unit)
        for step in k.range(depths.steps):
            for number in range(self._unit.depth_per_step):
                self._prefetch(streamed, step + number * depths.steps)
            for lanes in k.vectors(self._size):
                self._strip.row(step)[Lanes(lanes.start)] = depths.across(streamed.rows.T, 0, lanes, step)
            if depths.paired:
                self._pair(weights, step, depths)
        left = depths.as_left(k, self._strip.T, self._size, self._padded_size, STREAMED)
        right = depths.as_right(k, weights, self.length)
        for row, lanes, total in self._product(depths, left, self._size, right):
            before = sums.row(row)[lanes]
            sums.row(row)[lanes] = before + total if kept is None else before.fma(kept[lanes], total)

    def store(self, rows: Matrix, sums: Matrix, factors: Pointer | Float) -> None:
        """The sums, times a number for each token or one for all."""
        k = self.k
        transpose(k, self._strip, sums, self._size, self.length)
        for row in k.range(self.length):
            factor = factors[row] if isinstance(factors, Pointer) else factors
            for lanes in k.vectors(self._size):
                rows.row(row)[lanes] = self._strip.row(row)[Lanes(lanes.start)] * factor

    def _stage(self, block: Block) -> None:
        for row in self.k.range(block.length):
            self._prefetch(block, row)
            for steps in self._head.vectors(self.k):
                self._strip.row(row)[Lanes(steps.start)] = self._head.along(block.rows, row, steps)

    def _prefetch(self, block: Block, row: Int) -> None:
        """A head's rows lie too far apart for the CPU to see them coming."""
        if block.is_cold is not None:
            with self.k.when(block.is_cold):
                block.rows.row(row + STREAMED).prefetch_all(self._size, level=2)

    def _pair(self, weights: Matrix, step: Int, depths: Depths) -> None:
        """Rounds two rows into one, as `Depths.across` pairs the tokens."""
        k, partner = self.k, step + depths.steps
        order = [lane // 2 + lane % 2 * k.lanes for lane in range(2 * k.lanes)]
        for lanes in self.vectors():
            rows = weights.row(step)[lanes], (partner < depths.count).select(weights.row(partner)[lanes], 0.0)
            low, high = map(k.target.to_bfloat16, rows)
            weights.row(step)[lanes] = low.shuffled(order, high).split(I32).as_float()

    def _product(self, depths: Depths, left: Matrix, rows: Index, right: Matrix) -> Iterator[tuple[Int, Lanes, Float]]:
        k = self.k
        for column in k.range(0, self.length, self._unit.width):
            for top in k.range(0, rows, self._height):
                yield from tile(self._unit.sums(k, self._height), top, column, Factors(left, right, depths.steps))


class OnlineSoftmax:
    """For each held query: the peak of its scores so far, and the sums of its weights and of its weighted values."""

    def __init__(self, held: Held) -> None:
        self._held, self.sums = held, held.sums()
        self.peaks, self.totals, self._kept = held.filled(LOWEST), held.filled(0.0), held.filled(0.0)

    def add(self, scores: Matrix, values: Block) -> None:
        """This uses up `scores` [streamed, held]."""
        held, k, peaks, kept = self._held, self._held.k, self.peaks, self._kept
        for panel in held.panels():
            highest = [Variable(peaks[lanes]) for lanes in panel]
            for row in k.range(values.length):
                for peak, lanes in zip(highest, panel, strict=True):
                    peak.value = peak.value.max(scores.row(row)[lanes])
            for peak, lanes in zip(highest, panel, strict=True):
                kept[lanes] = exp_below_zero(peaks[lanes] - peak.value)
                peaks[lanes] = peak.value
            running = [Variable(self.totals[lanes] * kept[lanes]) for lanes in panel]
            for row in k.range(values.length):
                for total, peak, lanes in zip(running, highest, panel, strict=True):
                    scores.row(row)[lanes] = weight = exp_below_zero(scores.row(row)[lanes] - peak.value, held.dtype)
                    total.value += weight
            for total, lanes in zip(running, panel, strict=True):
                self.totals[lanes] = total.value
        held.add(self.sums, scores, values, kept)

    def finish(self, rows: Matrix, shares: Pointer) -> None:
        """`shares` gets the inverse of each total. A query that has seen no key gives zeros."""
        for lanes in self._held.k.vectors(self._held.length):
            shares[lanes] = self.totals[lanes].equals(0.0).select(0.0, 1.0 / self.totals[lanes])
        self._held.store(rows, self.sums, shares)


def exp_below_zero(x: Float, dtype: str = "float32") -> Float:
    return exp2(x * BITS_PER_NAT, dtype)
