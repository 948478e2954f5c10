"""The products of attention, between a block of tokens that a thread holds and the blocks that stream past it.

The held tokens lie across the lanes of every matrix here, so a softmax over the streamed ones sums no lanes. Lanes and
rows past a block's tokens hold leftovers, which reach no result.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tensorlift.arithmetic import round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.attention import from_both_ends
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.ops.factors import Depths, factor, unit_for
from tensorlift.backends.cpu.ops.matrices import Factors, tile, transpose
from tensorlift.backends.cpu.values import I32, Float, Index, Int, Lanes, Pointer

# Whole panels and whole tiles on every target.
HELD, STREAMED = 64, 96


class Tokens(NamedTuple):
    """Neighbouring tokens of one head, in arrays [B, H, T, ...]."""

    batch: Int
    head: Int
    first: Int
    length: Int

    def of(self, array: Array) -> Pointer:
        return array.at(self.batch, self.head, self.first)

    def factor(self, array: Array, along_depth: bool) -> Matrix:
        return factor(self.of(array), array.strides[2], along_depth)


def held_blocks(k: Kernel, like: Array) -> Iterator[Tokens]:
    """This thread's."""
    batches, heads, tokens, _ = like.shape
    blocks = tokens.ceil_div(HELD)
    for item in k.balance(batches * heads * blocks):
        first = from_both_ends(item % blocks, blocks) * HELD
        yield Tokens(item // blocks // heads, item // blocks % heads, first, (tokens - first).min(HELD))


def streamed_blocks(k: Kernel, batch: Int, head: Int, start: Index, stop: Int) -> Iterator[Tokens]:
    for first in k.range(start, stop, STREAMED):
        yield Tokens(batch, head, first, (stop - first).min(STREAMED))


class Held:
    """Each method that returns a matrix sets memory aside for it once, where the kernel is emitted."""

    def __init__(self, k: Kernel, tokens: Tokens, size: int, dtype: str) -> None:
        self._k, self._tokens, self._size = k, tokens, size
        self._unit = unit_for(k, dtype)
        self._head = Depths(k.index(0), k.index(size), self._unit)
        # Whole tiles, vectors and instructions, whether the head's size is a product's rows or its depth.
        self._padded_size = round_up(round_up(size, self._unit.height), max(k.lanes, self._unit.steps))
        self._strip = Matrix.scratch(k, max(HELD, STREAMED), self._padded_size)

    def panels(self) -> Iterator[list[Lanes]]:
        k = self._k
        for left in k.range(0, self._tokens.length, self._unit.width):
            yield [Lanes(left + start) for start in range(0, self._unit.width, k.lanes)]

    def vectors(self) -> Iterator[Lanes]:
        for panel in self.panels():
            yield from panel

    def numbers(self, array: Array) -> Pointer:
        """Of [B, H, T], in memory that whole panels may be read from."""
        copy = self._k.scratch("float32", HELD)
        for lanes in self._k.vectors(self._tokens.length):
            copy[lanes] = self._tokens.of(array)[lanes]
        return copy

    def filled(self, value: float) -> Pointer:
        numbers = self._k.scratch("float32", HELD)
        for lanes in self.vectors():
            numbers[lanes] = value
        return numbers

    def load(self, array: Array) -> Matrix:
        """[steps, held]"""
        held = Matrix.scratch(self._k, self._padded_size, HELD)
        self._stage(array, self._tokens)
        transpose(self._k, held, self._strip, self._tokens.length, self._head.steps)
        return self._head.as_right(self._k, held, self._tokens.length)

    def dots(self, held: Matrix, array: Array, streamed: Tokens, scale: Float | float = 1.0) -> Matrix:
        """[streamed, held]"""
        dots = Matrix.scratch(self._k, STREAMED, HELD)
        self._stage(array, streamed)
        left = self._head.as_left(self._k, self._strip, streamed.length, STREAMED, self._padded_size)
        for row, lanes, total in self._product(self._head, left, streamed.length, held):
            dots.row(row)[lanes] = total * scale
        return dots

    def sums(self) -> Matrix:
        """Zeros [size, held]."""
        k = self._k
        sums = Matrix.scratch(k, self._padded_size, HELD)
        for row in k.range(self._padded_size):
            for lanes in self.vectors():
                sums.row(row)[lanes] = 0.0
        return sums

    def add(self, sums: Matrix, weights: Matrix, array: Array, streamed: Tokens, kept: Pointer | None = None) -> None:
        """sums = kept·sums + the streamed tokens of the array, weighted. This uses up `weights` [streamed, held]."""
        k, depths = self._k, Depths(self._k.index(0), streamed.length, self._unit)
        for step in k.range(depths.steps):
            for lanes in k.vectors(self._size):
                self._strip.row(step)[Lanes(lanes.start)] = depths.across(streamed.factor(array, False), 0, lanes, step)
            if depths.paired:
                self._pair(weights, step, depths)
        left = depths.as_left(k, self._strip.T, self._size, self._padded_size, STREAMED)
        right = depths.as_right(k, weights, self._tokens.length)
        for row, lanes, total in self._product(depths, left, self._size, right):
            before = sums.row(row)[lanes]
            sums.row(row)[lanes] = before + total if kept is None else before.fma(kept[lanes], total)

    def store(self, array: Array, sums: Matrix, factors: Pointer | Float) -> None:
        """The sums, times a number for each token or one for all."""
        k = self._k
        transpose(k, self._strip, sums, self._size, self._tokens.length)
        for row in k.range(self._tokens.length):
            factor = factors[row] if isinstance(factors, Pointer) else factors
            for lanes in k.vectors(self._size):
                self._tokens.factor(array, True).at(row, 0)[lanes] = self._strip.row(row)[Lanes(lanes.start)] * factor

    def _stage(self, array: Array, tokens: Tokens) -> None:
        for row in self._k.range(tokens.length):
            for steps in self._head.vectors(self._k):
                self._strip.row(row)[Lanes(steps.start)] = self._head.along(tokens.factor(array, True), row, steps)

    def _pair(self, weights: Matrix, step: Int, depths: Depths) -> None:
        """Rounds two rows into one, as `Depths.across` pairs the tokens."""
        k, partner = self._k, step + depths.steps
        order = [lane // 2 + lane % 2 * k.lanes for lane in range(2 * k.lanes)]
        for lanes in self.vectors():
            rows = weights.row(step)[lanes], (partner < depths.count).select(weights.row(partner)[lanes], 0.0)
            low, high = map(k.target.to_bfloat16, rows)
            weights.row(step)[lanes] = low.shuffled(order, high).split(I32).as_float()

    def _product(self, depths: Depths, left: Matrix, rows: Index, right: Matrix) -> Iterator[tuple[Int, Lanes, Float]]:
        k = self._k
        for column in k.range(0, self._tokens.length, self._unit.width):
            for top in k.range(0, rows, self._unit.height):
                yield from tile(self._unit.sums(k), top, column, Factors(left, right, depths.steps))
