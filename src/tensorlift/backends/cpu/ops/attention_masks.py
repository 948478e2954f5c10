"""What a mask and causality do to a block of attention's scores."""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.ops.attention_blocks import HELD, STREAMED, Held, Tokens
from tensorlift.backends.cpu.ops.matrices import transpose
from tensorlift.backends.cpu.values import I32, Bool, Float, Int, Lanes, Variable


class Bias(NamedTuple):
    """Of a block, by query and key. Its values are defined only if it `matters`."""

    values: Matrix
    matters: Bool
    queries: Tokens
    keys: Tokens

    def add_to(self, k: Kernel, scores: Matrix, held: Held, holds_queries: bool) -> None:
        values = self.values
        with k.when(self.matters):
            if holds_queries:
                values = Matrix.scratch(k, STREAMED, HELD)
                transpose(k, values, self.values, self.queries.length, self.keys.length)
            for row in k.range((self.keys if holds_queries else self.queries).length):
                for lanes in held.vectors():
                    bias = values.row(row)[lanes]
                    scores.row(row)[lanes] = bias.equals(-math.inf).select(bias, scores.row(row)[lanes] + bias)


@dataclass(frozen=True)
class Masking:
    """`mask` [B, H, T, S] is added to the scores, or if boolean says which count. Query t is causal up to key t."""

    k: Kernel
    mask: Array | None
    is_causal: bool

    def unless_hidden(self, queries: Tokens, keys: Tokens) -> Iterator[Bias]:
        """Yields, unless the mask hides all these keys from all these queries."""
        k, most = self.k, max(HELD, STREAMED)
        values, never = Matrix.scratch(k, most, most), k.lane_numbers() < 0
        shows, matters = Variable(never), Variable(never)
        # As values of the kernel, these spare a path for each case. LLVM folds them.
        masked = k.index(self.mask is not None) > 0
        crosses_diagonal = (k.index(self.is_causal) > 0) & (keys.first + keys.length > queries.first + 1)
        with k.when(masked | crosses_diagonal):
            for row in k.range(queries.length):
                for lanes in k.vectors(keys.length):
                    values.row(row)[Lanes(lanes.start)] = bias = self._bias(queries, row, keys, lanes)
                    shows.value |= lanes.only(bias, -math.inf).differs(-math.inf)
                    matters.value |= lanes.only(bias, 0.0).differs(0.0)
        with k.when(~masked | shows.value.across(operator.or_)):
            yield Bias(values, matters.value.across(operator.or_), queries, keys)

    def _bias(self, queries: Tokens, row: Int, keys: Tokens, lanes: Lanes) -> Float:
        k, bias = self.k, self.k.vector(0.0)
        if self.mask:
            given = queries.factor(self.mask, True).at(row, keys.first)[lanes]
            bias = given if isinstance(given, Float) else given.differs(0).select(bias, -math.inf)
        if self.is_causal:
            last_lane = (queries.first + row - keys.first - lanes.start).min(k.lanes).resized(I32)
            bias = (k.lane_numbers() <= last_lane).select(bias, -math.inf)
        return bias
