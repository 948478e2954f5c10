"""Cross entropy over logits [rows, classes]. A row whose label is negative has no loss."""

import triton.language as tl

from tensorlift.backends.gpu.formulas import Binding, fold_rows
from tensorlift.backends.gpu.maths import Int, kernel, load, store
from tensorlift.backends.gpu.ops.arrays import Array, at
from tensorlift.backends.gpu.ops.rows import columns, over_rows, own_rows
from tensorlift.plan.rows import SOFTMAX


@over_rows("logits", B=Binding(SOFTMAX, results=("x",)))
@kernel
def cross_entropy(
    B: tl.constexpr, rows: Int, cols: Int, losses: Array, moments: Array, logits: Array, labels: Array,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """`moments` [rows, 2] keeps each row's peak and Σexp(x − peak), which are the folds of its softmax."""
    row, live = own_rows(rows, HEIGHT)
    label = tl.load(at(labels, row), live, -1)
    peak, total = fold_rows(B, (at(logits, row),), label >= 0, cols, WIDTH)
    tl.store(at(moments, row, 0), peak, live)
    tl.store(at(moments, row, 1), total, live)
    loss = tl.log(total) - (load(at(logits, row, label), label >= 0) - peak)
    tl.store(at(losses, row), tl.where(label >= 0, loss, 0), live)


@over_rows("logits")
@kernel
def cross_entropy_backward(
    rows: Int, cols: Int, dx: Array, dlosses: Array, moments: Array, logits: Array, labels: Array, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, live = own_rows(rows, HEIGHT)
    label, gradient = tl.load(at(labels, row), live, -1), load(at(dlosses, row), live)
    peak, total = load(at(moments, row, 0), live), load(at(moments, row, 1), live)
    for start in range(0, cols, WIDTH):
        col, mask = columns(start, cols, live, WIDTH)
        p = tl.exp(load(at(logits, row, col), mask) - peak) / total
        store(at(dx, row, col), tl.where(label >= 0, gradient * tl.where(col == label, p - 1, p), 0), mask)
