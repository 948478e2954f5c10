"""SwiGLU, norms and softmax over arrays [rows, cols]."""

from collections.abc import Iterator
from dataclasses import dataclass

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels import formulas as rows
from tensorlift.backends.cpu.kernels.maths import sigmoid
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.values import Float, Int, Lanes, Pointer
from tensorlift.plan.rows import SOFTMAX

# Threads share a long row in pieces of this many elements.
_PIECE = 4096


def silu(x: Float) -> Float:
    return x * sigmoid(x)


def silu_and_slope(x: Float) -> tuple[Float, Float]:
    share = sigmoid(x)
    return x * share, share * x.fma(1.0 - share, 1.0)


def _elements(k: Kernel, like: Array) -> Iterator[tuple[Int, Lanes]]:
    count, cols = like.shape
    pieces = cols.ceil_div(_PIECE)
    for item in k.share(count * pieces):
        row, left = item // pieces, item % pieces * _PIECE
        for lanes in k.vectors((cols - left).min(_PIECE)):
            yield row, Lanes(left + lanes.start, lanes.mask)


def swiglu(k: Kernel, y: Array, gate: Array, up: Array) -> None:
    for row, lanes in _elements(k, y):
        y.at(row)[lanes] = silu(gate.at(row)[lanes]) * up.at(row)[lanes]


def swiglu_backward(k: Kernel, dgate: Array | None, dup: Array | None, dy: Array, gate: Array, up: Array) -> None:
    for row, lanes in _elements(k, dy):
        (value, slope), gradient = silu_and_slope(gate.at(row)[lanes]), dy.at(row)[lanes]
        if dgate:
            dgate.at(row)[lanes] = gradient * up.at(row)[lanes] * slope
        if dup:
            dup.at(row)[lanes] = gradient * value


def dot(k: Kernel, cols: Int | int, left: Pointer, right: Pointer) -> Float:
    return rows.row_sum(k, cols, lambda lanes: left[lanes] * right[lanes])


@dataclass(frozen=True)
class Norm:
    """y = x/√(per_col·Σx² + eps)·(offset + weight). per_col is 1 in an L2 norm, and 1/cols in an RMS norm."""

    k: Kernel
    x: Array
    weight: Array | None
    per_col: Float
    eps: Float
    offset: Float

    def scale(self, row: Int) -> Float:
        x = self.x.at(row)
        return 1.0 / dot(self.k, self.x.shape[1], x, x).fma(self.per_col, self.eps).sqrt()

    def weighted(self, value: Float, lanes: Lanes) -> Float:
        return value * (self.weight.base[lanes] + self.offset) if self.weight else value

    def weighted_dot(self, row: Int, other: Pointer) -> Float:
        x = self.x.at(row)
        return rows.row_sum(self.k, self.x.shape[1], lambda lanes: self.weighted(other[lanes], lanes) * x[lanes])


def norm(k: Kernel, y: Array, x: Array, weight: Array | None, *constants: Float) -> None:
    op, (count, cols) = Norm(k, x, weight, *constants), x.shape
    for row in k.share(count):
        scale = op.scale(row)
        for lanes in k.vectors(cols):
            y.at(row)[lanes] = op.weighted(x.at(row)[lanes] * scale, lanes)


def norm_backward(
    k: Kernel, dx: Array | None, dy: Array, x: Array, dweights: Array | None, weight: Array | None, *constants: Float
) -> None:
    """Each thread adds to its own row of `dweights`."""
    op, (count, cols) = Norm(k, x, weight, *constants), x.shape
    for row in k.share(count):
        gradient, scale = dy.at(row), op.scale(row)
        if dx:
            along = op.weighted_dot(row, gradient) * scale * op.per_col
        for lanes in k.vectors(cols):
            unit, dunit = x.at(row)[lanes] * scale, op.weighted(gradient[lanes], lanes)
            if dweights:
                own = dweights.at(k.thread)
                own[lanes] = gradient[lanes].fma(unit, own[lanes])
            if dx:
                dx.at(row)[lanes] = (dunit - unit * along) * scale


def softmax(k: Kernel, y: Array, x: Array) -> None:
    for row in k.share(x.shape[0]):
        rows.write_row(k, y.at(row), SOFTMAX, {"x": x.at(row)}, x.shape[1])


def softmax_backward(k: Kernel, dx: Array, dy: Array, y: Array) -> None:
    count, cols = y.shape
    for row in k.share(count):
        mean = dot(k, cols, dy.at(row), y.at(row))
        for lanes in k.vectors(cols):
            dx.at(row)[lanes] = (dy.at(row)[lanes] - mean) * y.at(row)[lanes]
