"""The products of attention, between a block of tokens that a thread holds and the blocks that stream past it.

The held tokens lie across the lanes of every matrix here, so a softmax over the streamed ones sums no lanes. Lanes and
rows past a block's tokens hold leftovers, which reach no result.
"""

from collections.abc import Iterator
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.attention import from_both_ends
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.ops.factors import Factor, Span, multiply_tile
from tensorlift.backends.cpu.ops.matrices import Matrix, padded, transpose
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

    def factor(self, array: Array, along_depth: bool) -> Factor:
        return Factor(self.of(array), array.strides[2], along_depth)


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
        self._paired = k.target.has_bfloat16_dot and dtype == "bfloat16"
        self._head = Span(k.index(0), k.index(size), self._paired)
        self._strip = Matrix.scratch(k, max(HELD, STREAMED), padded(size, k.target.tile_rows))

    def panels(self) -> Iterator[list[Lanes]]:
        k = self._k
        for left in k.range(0, self._tokens.length, k.target.panel_width):
            yield [Lanes(left + start) for start in range(0, k.target.panel_width, k.lanes)]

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
        held = Matrix.scratch(self._k, padded(self._size, self._k.lanes), HELD)
        self._stage(array, self._tokens)
        transpose(self._k, held, self._strip, self._tokens.length, self._head.steps)
        return held

    def dots(self, held: Matrix, array: Array, streamed: Tokens, scale: Float | float = 1.0) -> Matrix:
        """[streamed, held]"""
        dots = Matrix.scratch(self._k, STREAMED, HELD)
        self._stage(array, streamed)
        for row, lanes, total in self._product(self._head, Factor(*self._strip, True), streamed.length, held):
            dots.row(row)[lanes] = total * scale
        return dots

    def sums(self) -> Matrix:
        """Zeros [size, held]."""
        k = self._k
        rows = padded(padded(self._size, k.target.tile_rows), k.lanes)
        sums = Matrix.scratch(k, rows, HELD)
        for row in k.range(rows):
            for lanes in self.vectors():
                sums.row(row)[lanes] = 0.0
        return sums

    def add(self, sums: Matrix, weights: Matrix, array: Array, streamed: Tokens, kept: Pointer | None = None) -> None:
        """sums = kept·sums + the streamed tokens of the array, weighted. This uses up `weights` [streamed, held]."""
        k, span = self._k, Span(self._k.index(0), streamed.length, self._paired)
        for step in k.range(span.steps):
            for lanes in k.vectors(self._size):
                self._strip.row(step)[Lanes(lanes.start)] = span.across(streamed.factor(array, False), 0, lanes, step)
            if self._paired:
                self._pair(weights, step, span)
        for row, lanes, total in self._product(span, Factor(*self._strip, False), self._size, weights):
            before = sums.row(row)[lanes]
            sums.row(row)[lanes] = before + total if kept is None else before.times_plus(kept[lanes], total)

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

    def _pair(self, weights: Matrix, step: Int, span: Span) -> None:
        """Rounds two rows into one, as `Span.across` pairs the tokens."""
        k, partner = self._k, step + span.steps
        order = [lane // 2 + lane % 2 * k.lanes for lane in range(2 * k.lanes)]
        for lanes in self.vectors():
            rows = weights.row(step)[lanes], (partner < span.depth).select(weights.row(partner)[lanes], 0.0)
            low, high = map(k.target.to_bfloat16, rows)
            weights.row(step)[lanes] = low.shuffled(order, high).split(I32).as_float()

    def _product(self, span: Span, strip: Factor, rows: Index, right: Matrix) -> Iterator[tuple[Int, Lanes, Float]]:
        k = self._k
        for panel in self.panels():
            for top in k.range(0, rows, k.target.tile_rows):
                lines = strip._replace(base=strip.at(top, 0))
                for row, totals in enumerate(multiply_tile(k, span, lines, right.base + panel[0].start, right.stride)):
                    for lanes, total in zip(panel, totals, strict=True):
                        yield top + row, lanes, total
