"""Each token's sum of its experts' rows. `places` [tokens, choices] names every row once."""

import triton.language as tl
from torch import Tensor

from tensorlift.backends.gpu.maths import Int, kernel, load, store
from tensorlift.backends.gpu.ops.arrays import Array, at
from tensorlift.backends.gpu.ops.rows import columns, launch_rows, own_rows, row_dot


def combine_rows(y: Tensor, rows: Tensor, places: Tensor, weights: Tensor | None) -> None:
    launch_rows(_combine, y, y, rows, places, weights, places.shape[1])


@kernel
def _combine(
    rows: Int, cols: Int, y: Array, x: Array, places: Array, weights: Array, choices: Int, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, live = own_rows(rows, HEIGHT)
    for start in range(0, cols, WIDTH):
        col, mask = columns(start, cols, live, WIDTH)
        total = tl.zeros(mask.shape, tl.float32)
        for choice in range(choices):
            row = load(at(x, tl.load(at(places, token, choice), live, 0), col), mask)
            total += row if weights is None else row * load(at(weights, token, choice), live)
        store(at(y, token, col), total, mask)


def combine_rows_backward(
    drows: Tensor | None, dweights: Tensor | None, dy: Tensor, rows: Tensor, places: Tensor, weights: Tensor | None
) -> None:
    launch_rows(_combine_backward, dy, drows, dweights, dy, rows, places, weights, places.shape[1])


@kernel
def _combine_backward(
    rows: Int, cols: Int, dx: Array, dweights: Array, dy: Array, x: Array, places: Array, weights: Array, choices: Int,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, live = own_rows(rows, HEIGHT)
    for choice in range(choices):
        place = tl.load(at(places, token, choice), live, 0)
        if dweights is not None:
            tl.store(at(dweights, token, choice), row_dot(at(dy, token), at(x, place), live, cols, WIDTH), live)
        if dx is not None:
            weight = 1.0 if weights is None else load(at(weights, token, choice), live)
            for start in range(0, cols, WIDTH):
                col, mask = columns(start, cols, live, WIDTH)
                store(at(dx, place, col), load(at(dy, token, col), mask) * weight, mask)
