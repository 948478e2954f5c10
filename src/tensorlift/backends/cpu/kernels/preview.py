"""What takes the place of the delta rule's recurrence in a previewed block."""

from collections.abc import Callable
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import exp, log
from tensorlift.backends.cpu.kernels.rows import row_sum, softmax
from tensorlift.backends.cpu.values import Float, Int, Lanes, Pointer, Variable
from tensorlift.backends.image import MAX_BLOCK_ROWS
from tensorlift.specs.preview import HISTORY_ROWS

_STRIDE = MAX_BLOCK_ROWS + 1


class Token(NamedTuple):
    """One head's inputs."""

    query: Pointer
    key: Pointer
    value: Pointer
    g: Pointer
    beta: Pointer


class BlockMixer:
    """A row's output is one sum over the rows of the matrix and the values of the block."""

    def __init__(self, k: Kernel, key_size: int, scale: float, decay_history: bool) -> None:
        self._k, self._key_size, self._scale, self._decay_history = k, key_size, scale, decay_history
        self._shares = k.scratch("float32", MAX_BLOCK_ROWS * _STRIDE)

    def weigh(self, rows: Int, token: Callable[[Int], Token], weights: Pointer) -> None:
        """Each row's softmax over the block and the history slot, which comes last and takes in its own factors."""
        k = self._k
        history = log((rows.to_float() * (1 / HISTORY_ROWS)).splat()).lane(0).times_plus(weights[2], weights[1])
        for row in k.range(rows):
            own, shares = token(row), self._shares + row * _STRIDE
            for other in k.range(rows):
                shares[other] = self._dot(own.query, token(other).key) * weights[0]
            shares[rows] = history
            softmax(k, rows + 1, shares, shares)
            shares[rows] *= exp(own.g[0]) * self._scale if self._decay_history else self._scale

    def mix(
        self, rows: Int, token: Callable[[Int], Token], slab: Pointer, columns: list[Lanes], y: Callable[[Int], Pointer]
    ) -> None:
        k, width = self._k, len(columns) * self._k.lanes
        # Half of a matmul tile's sums leave room for the slab's row. A last tile repeats its last row.
        height = max(2, k.target.tile_rows * k.target.tile_vectors // (2 * len(columns)))
        for top in k.range(0, rows, height):
            numbers = [(top + n).min(rows - 1) for n in range(height)]
            queries, shares = [token(n).query for n in numbers], [self._shares + n * _STRIDE for n in numbers]
            totals = [[Variable(k.vector(0.0)) for _ in columns] for _ in numbers]
            for depth in k.range(self._key_size):
                _add(totals, [x[depth] for x in queries], [(slab + depth * width)[x] for x in k.whole_vectors(width)])
            for row_totals, row_shares in zip(totals, shares, strict=True):
                for total in row_totals:
                    total.value *= row_shares[rows]
            for other in k.range(rows):
                _add(totals, [x[other] for x in shares], [token(other).value[lanes] for lanes in columns])
            for number, row_totals in zip(numbers, totals, strict=True):
                for lanes, total in zip(columns, row_totals, strict=True):
                    y(number)[lanes] = total.value

    def _dot(self, x: Pointer, y: Pointer) -> Float:
        return row_sum(self._k, self._key_size, lambda lanes: x[lanes] * y[lanes])


def _add(totals: list[list[Variable[Float]]], factors: list[Float], vectors: list[Float]) -> None:
    for row_totals, factor in zip(totals, factors, strict=True):
        for total, vector in zip(row_totals, vectors, strict=True):
            total.value = vector.times_plus(factor, total.value)
