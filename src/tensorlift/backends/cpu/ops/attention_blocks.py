"""Cuts arrays [B, H, T, ...] into the blocks that a thread holds, and those that stream past it."""

from collections.abc import Iterator
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.attention import from_both_ends
from tensorlift.backends.cpu.kernels.flash import HELD, STREAMED, Block
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.values import Index, Int, Pointer


class Tokens(NamedTuple):
    """Neighbouring tokens of one head."""

    batch: Int
    head: Int
    first: Int
    length: Int

    def of(self, array: Array) -> Pointer:
        return array.at(self.batch, self.head, self.first)

    def rows(self, array: Array) -> Matrix:
        return Matrix(self.of(array), array.strides[2])

    def block(self, array: Array) -> Block:
        return Block(self.rows(array), self.length)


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
