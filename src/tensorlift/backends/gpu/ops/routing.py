"""Each token's sum of its experts' rows. `places` [tokens, choices] names every row once."""

import triton.language as tl

from tensorlift.backends.gpu.formulas import Binding, fold_rows
from tensorlift.backends.gpu.maths import Int, kernel, load, store
from tensorlift.backends.gpu.ops.arrays import Array, at
from tensorlift.backends.gpu.ops.rows import columns, over_rows, own_rows
from tensorlift.plan.formula import Formula, X


@over_rows("y")
@kernel
def combine_rows(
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


@over_rows("dy", B=Binding((Formula.input("dy") * X).sum(), results=("dy", "x")))
@kernel
def combine_rows_backward(
    B: tl.constexpr, rows: Int, cols: Int, dx: Array, dweights: Array, dy: Array, x: Array, places: Array,
    weights: Array, choices: Int, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token, live = own_rows(rows, HEIGHT)
    for choice in range(choices):
        place = tl.load(at(places, token, choice), live, 0)
        if dweights is not None:
            (dweight,) = fold_rows(B, (at(dy, token), at(x, place)), live, cols, WIDTH)
            tl.store(at(dweights, token, choice), dweight, live)
        if dx is not None:
            weight = 1.0 if weights is None else load(at(weights, token, choice), live)
            for start in range(0, cols, WIDTH):
                col, mask = columns(start, cols, live, WIDTH)
                store(at(dx, place, col), load(at(dy, token, col), mask) * weight, mask)
