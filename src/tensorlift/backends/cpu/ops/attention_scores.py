"""Attention's scores S = scale·Q·Kᵀ + bias, a block at a time. The bias is what a mask and causality add."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.flash import HELD, STREAMED, Held
from tensorlift.backends.cpu.kernels.matrices import transpose
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.ops.attention_blocks import Tokens, held_blocks, streamed_blocks
from tensorlift.backends.cpu.values import I32, Float, Int, Lanes, Variable
from tensorlift.backends.op_records import T


@dataclass(frozen=True)
class AttentionShape:
    size: int
    is_causal: bool  # if so, query t sees the keys up to t


class AttentionOperands(NamedTuple, Generic[T]):
    """What gives P: query [B, H, T, D] and key [B, Hk, S, D]. A row is exp(S − peak)·share, by `peaks` [B, H, T]."""

    shape: AttentionShape
    query: T
    key: T
    mask: T | None  # [B, H, T, S], which is added to the scores, or if boolean says which count
    peaks: T
    shares: T


class Scores:
    """Walks the blocks of S that are not hidden, each as [streamed, held]."""

    def __init__(self, k: Kernel, scale: Float, operands: AttentionOperands[Array]) -> None:
        self._k, self._scale, self._operands, self._shape = k, scale, operands, operands.shape
        self._group = operands.query.shape[1] // operands.key.shape[1]

    def holding(self, array: Array) -> Iterator[tuple[Tokens, Held]]:
        for tokens in held_blocks(self._k, array):
            yield tokens, Held(self._k, tokens.length, self._shape.size, array.base.dtype)

    def of_queries(self, queries: Tokens, held: Held) -> Iterator[tuple[Tokens, Matrix]]:
        x, loaded = self._operands, held.load(queries.rows(self._operands.query))
        stop = x.key.shape[2].min(queries.first + queries.length) if self._shape.is_causal else x.key.shape[2]
        for keys in streamed_blocks(self._k, queries.batch, queries.head // self._group, 0, stop):
            yield from self._block(queries, keys, held, loaded, holds_queries=True)

    def of_keys(self, keys: Tokens, held: Held) -> Iterator[tuple[Tokens, Matrix]]:
        x, loaded = self._operands, held.load(keys.rows(self._operands.key))
        start = keys.first if self._shape.is_causal else 0
        for head in self._k.range(keys.head * self._group, (keys.head + 1) * self._group):
            for queries in streamed_blocks(self._k, keys.batch, head, start, x.query.shape[2]):
                yield from self._block(queries, keys, held, loaded, holds_queries=False)

    def _block(
        self, queries: Tokens, keys: Tokens, held: Held, loaded: Matrix, holds_queries: bool
    ) -> Iterator[tuple[Tokens, Matrix]]:
        """Yields the streamed tokens and their scores, unless the mask hides all these keys from all these queries."""
        k, x, most = self._k, self._operands, max(HELD, STREAMED)
        streamed, source = (keys, x.key) if holds_queries else (queries, x.query)
        biases, never = Matrix.scratch(k, most, most), k.lane_numbers() < 0
        shows, matters = Variable(never), Variable(never)
        # As values of the kernel, these spare a path for each case. LLVM folds them.
        masked = k.index(x.mask is not None) > 0
        crosses_diagonal = (k.index(self._shape.is_causal) > 0) & (keys.first + keys.length > queries.first + 1)
        with k.when(masked | crosses_diagonal):
            for row in k.range(queries.length):
                for lanes in k.vectors(keys.length):
                    biases.row(row)[Lanes(lanes.start)] = bias = self._bias(queries, row, keys, lanes)
                    shows.value |= lanes.only(bias, -math.inf).differs(-math.inf)
                    matters.value |= lanes.only(bias, 0.0).differs(0.0)
        with k.when(~masked | shows.value.across(operator.or_)):
            has_bias = matters.value.across(operator.or_)
            scores = held.dots(loaded, streamed.block(source), self._scale)
            with k.when(has_bias):
                if holds_queries:
                    by_query, biases = biases, Matrix.scratch(k, STREAMED, HELD)
                    transpose(k, biases, by_query, queries.length, keys.length)
                for row in k.range(streamed.length):
                    for lanes in held.vectors():
                        bias = biases.row(row)[lanes]
                        scores.row(row)[lanes] = bias.equals(-math.inf).select(bias, scores.row(row)[lanes] + bias)
            yield streamed, scores

    def _bias(self, queries: Tokens, row: Int, keys: Tokens, lanes: Lanes) -> Float:
        k, bias = self._k, self._k.vector(0.0)
        if mask := self._operands.mask:
            given = queries.rows(mask).at(row, keys.first)[lanes]
            bias = given if isinstance(given, Float) else given.differs(0).select(bias, -math.inf)
        if self._shape.is_causal:
            last_lane = (queries.first + row - keys.first - lanes.start).min(k.lanes).resized(I32)
            bias = (k.lane_numbers() <= last_lane).select(bias, -math.inf)
        return bias
