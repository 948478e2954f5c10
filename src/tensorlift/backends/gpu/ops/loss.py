"""Cross entropy over logits [rows, classes]. A row whose label is negative has no loss."""

import triton.language as tl
from torch import Tensor

from tensorlift.backends.gpu.maths import Int, kernel, load, store
from tensorlift.backends.gpu.ops.arrays import Array, at
from tensorlift.backends.gpu.ops.rows import columns, fold, launch_rows, own_rows


def cross_entropy(losses: Tensor, moments: Tensor, logits: Tensor, labels: Tensor) -> None:
    """`moments` [rows, 2] keeps each row's peak and Σexp(x − peak)."""
    launch_rows(_cross_entropy, logits, losses, moments, logits, labels)


@kernel
def _cross_entropy(
    rows: Int, cols: Int, losses: Array, moments: Array, x: Array, labels: Array, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, live = own_rows(rows, HEIGHT)
    label = tl.load(at(labels, row), live, -1)
    peak = fold("amax", at(x, row), label >= 0, cols, 0.0, WIDTH)
    total = fold("exp", at(x, row), label >= 0, cols, peak, WIDTH)
    tl.store(at(moments, row, 0), peak, live)
    tl.store(at(moments, row, 1), total, live)
    loss = tl.log(total) - (load(at(x, row, label), label >= 0) - peak)
    tl.store(at(losses, row), tl.where(label >= 0, loss, 0), live)


def cross_entropy_backward(dx: Tensor, dlosses: Tensor, moments: Tensor, logits: Tensor, labels: Tensor) -> None:
    launch_rows(_cross_entropy_backward, logits, dx, dlosses, moments, logits, labels)


@kernel
def _cross_entropy_backward(
    rows: Int, cols: Int, dx: Array, dlosses: Array, moments: Array, x: Array, labels: Array, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, live = own_rows(rows, HEIGHT)
    label, gradient = tl.load(at(labels, row), live, -1), load(at(dlosses, row), live)
    peak, total = load(at(moments, row, 0), live), load(at(moments, row, 1), live)
    for start in range(0, cols, WIDTH):
        col, mask = columns(start, cols, live, WIDTH)
        p = tl.exp(load(at(x, row, col), mask) - peak) / total
        store(at(dx, row, col), tl.where(label >= 0, gradient * tl.where(col == label, p - 1, p), 0), mask)
