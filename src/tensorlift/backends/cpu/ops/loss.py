"""Cross entropy over logits [rows, classes]. A row whose label is negative has no loss."""

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import row_max, row_sum
from tensorlift.backends.cpu.kernels.maths import exp, log
from tensorlift.backends.cpu.ops.arrays import Array


def cross_entropy(k: Kernel, losses: Array, moments: Array, logits: Array, labels: Array) -> None:
    """`moments` [rows, 2] keeps each row's peak and Σexp(x − peak)."""
    count, classes = logits.shape
    for row in k.balance(count):
        x, label = logits.at(row), labels.at(row)[0]
        losses.at(row)[0] = moments.at(row)[0] = moments.at(row)[1] = 0.0
        with k.when(label >= 0):
            moments.at(row)[0] = peak = row_max(k, classes, x.__getitem__)
            moments.at(row)[1] = total = row_sum(k, classes, lambda lanes: exp(x[lanes] - peak))  # noqa: B023
            losses.at(row)[0] = log(total) - (x[label] - peak)


def cross_entropy_backward(k: Kernel, dx: Array, dlosses: Array, moments: Array, logits: Array, labels: Array) -> None:
    count, classes = logits.shape
    for row in k.balance(count):
        x, label = logits.at(row), labels.at(row)[0]
        with k.when(label < 0):
            for lanes in k.vectors(classes):
                dx.at(row)[lanes] = 0.0
        with k.when(label >= 0):
            gradient, peak, total = dlosses.at(row)[0], moments.at(row)[0], moments.at(row)[1]
            share = gradient / total
            for lanes in k.vectors(classes):
                dx.at(row)[lanes] = exp(x[lanes] - peak) * share
            dx.at(row)[label] = (exp(x[label] - peak) / total - 1.0) * gradient
