"""What only a previewed block needs: a mixer in place of the delta rule's recurrence, and its coreset of experts."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

from tensorlift.arithmetic import round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import row_sum, write_row
from tensorlift.backends.cpu.kernels.maths import exp, log
from tensorlift.backends.cpu.kernels.routing import top_k
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.spans import Span, spans
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.targets.units import Decoded
from tensorlift.backends.cpu.values import I32, Float, Int, Lanes, Pointer
from tensorlift.backends.image import MAX_BLOCK_ROWS
from tensorlift.plan.rows import SOFTMAX
from tensorlift.specs.preview import HISTORY_ROWS


class Token(NamedTuple):
    """One head's inputs."""

    q: Pointer
    k: Pointer
    v: Pointer
    g: Pointer


class BlockMixer:
    """A row's output is one sum over the rows of the matrix and the values of the block."""

    def __init__(self, k: Kernel, key_size: int, width: int, scale: float, decay_history: bool) -> None:
        """`width` is that of a slab of the matrix."""
        self._k, self._key_size, self._width = k, key_size, width
        self._scale, self._decay_history = scale, decay_history
        self._unit = k.target.unit("float32")
        # Half of the unit's sums leave registers for a slab's wider rows.
        self._height = max(2, self._unit.height * self._unit.width // (2 * width))
        rows = round_up(MAX_BLOCK_ROWS, self._height)
        self._queries, self._shares = Matrix.scratch(k, rows, key_size), Matrix.scratch(k, rows, MAX_BLOCK_ROWS + 1)

    def weigh(
        self, rows: Int, token: Callable[[Int], Token], logit_scale: Float, history_bias: Float, history_c: Float
    ) -> None:
        """Each row's softmax over the block and the history slot, whose share scales the row's query.

        The last row is repeated to fill its tile.
        """
        k = self._k
        history = log((rows.to_float() * (1 / HISTORY_ROWS)).splat()).lane(0).fma(history_c, history_bias)
        for row in k.range(round_up(rows, self._height)):
            own, shares = token(row.min(rows - 1)), self._shares.row(row)
            for other in k.range(rows):
                shares[other] = self._dot(own.q, token(other).k) * logit_scale
            shares[rows] = history
            write_row(k, shares, SOFTMAX, {"x": shares}, rows + 1)
            factor = shares[rows] * (exp(own.g[0]) * self._scale if self._decay_history else self._scale)
            for lanes in k.vectors(self._key_size):
                self._queries.row(row)[lanes] = own.q[lanes] * factor

    def mix(self, rows: Int, token: Callable[[Int], Token], slab: Pointer, y: Matrix) -> None:
        """A token's values start at the slab's first column."""
        k, width = self._k, self._width
        columns = k.unrolled_vectors(0, width)
        history = Decoded(1, lambda key: [[(slab + key * width)[lanes] for lanes in columns]])
        values = Decoded(1, lambda other: [[token(k.index(other)).v[lanes] for lanes in columns]])
        for top in k.range(0, rows, self._height):
            sums = self._unit.sums(k, self._height, round_up(width, k.lanes))
            sums.add(self._queries.starting_at(top), history, self._key_size)
            sums.add(self._shares.starting_at(top), values, rows)
            for row, lanes, total in sums.results():
                y.row((top + row).min(rows - 1))[columns[lanes.start // k.lanes]] = total

    def _dot(self, x: Pointer, y: Pointer) -> Float:
        return row_sum(self._k, self._key_size, lambda lanes: x[lanes] * y[lanes])


@dataclass(frozen=True)
class CoresetKernel:
    """Every thread finds a block's coreset for itself, and then masks its share of the rows."""

    name: ClassVar[str] = "coreset"

    source: Runs
    count: int
    top_p: float

    @property
    def experts(self) -> int:
        return self.source.size

    def emit(self, k: Kernel, segments: Pointer, y: Pointer, x: Pointer) -> None:
        left_out = k.scratch("float32", self.experts)
        for span in spans(k, segments):
            for lanes in k.vectors(self.experts):
                left_out[lanes] = 0.0
            with k.when(span.previews):
                self._choose(k, self._masses(k, span, x), left_out)
            for token in k.share(span.rows):
                row = span.first_row + token
                for lanes in k.vectors(self.experts):
                    logits = self.source.at(x, row, k.index(0))[lanes]
                    (y + row * self.experts)[lanes] = (left_out[lanes] > 0.0).select(-math.inf, logits)

    def _masses(self, k: Kernel, span: Span, x: Pointer) -> Pointer:
        masses, p = (k.scratch("float32", self.experts) for _ in range(2))
        for lanes in k.vectors(self.experts):
            masses[lanes] = 0.0
        for row in k.range(span.first_row, span.first_row + span.rows):
            write_row(k, p, SOFTMAX, {"x": self.source.at(x, row, k.index(0))}, self.experts)
            chosen = top_k(k, p, self.experts, self.count)
            for rank in k.range(self.count):
                masses[chosen[rank]] += p[chosen[rank]]
        return masses

    def _choose(self, k: Kernel, masses: Pointer, left_out: Pointer) -> None:
        """Without sorting: an expert is left out if those that precede it hold enough."""

        def preceding(expert: Int, lanes: Lanes) -> Float:
            is_earlier = k.lane_numbers() < (expert - lanes.start).resized(I32)
            precedes = (masses[lanes] > masses[expert]) | (masses[lanes].equals(masses[expert]) & is_earlier)
            return precedes.select(masses[lanes], 0.0)

        enough = row_sum(k, self.experts, masses.__getitem__) * self.top_p
        for expert in k.range(self.experts):
            before = row_sum(k, self.experts, partial(preceding, expert))
            left_out[expert] = ((before > 0.0) & (before >= enough)).to_float()
