"""Softmax attention and its gradients, without a matrix of scores.

    S = scale·Q·Kᵀ + bias      P = softmax(S)      Y = P·V
    dV = Pᵀ·dY      dS = P ⊙ (dY·Vᵀ − Σ dY ⊙ Y)      dQ = scale·dS·K      dK = scale·dSᵀ·Q

The gradient of the queries and those of the keys and values each have a kernel that finds P again. That takes seven
products in place of five, but no two threads add to one sum, so any number of them gives the same bits.
"""

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.flash import OnlineSoftmax, exp_below_zero
from tensorlift.backends.cpu.kernels.matrices import dot
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.ops.attention_blocks import held_blocks
from tensorlift.backends.cpu.ops.attention_scores import AttentionOperands, Scores
from tensorlift.backends.cpu.values import Float


def attention(k: Kernel, y: Array, value: Array, scale: Float, x: AttentionOperands[Array]) -> None:
    """Writes `peaks` and `shares` too. A query that sees no key gives zeros."""
    scores = Scores(k, scale, x)
    for queries, held in scores.holding(x.query):
        softmax = OnlineSoftmax(held)
        for keys, weights in scores.of_queries(queries, held):
            softmax.add(weights, keys.block(value))
        for lanes in k.vectors(queries.length):
            queries.of(x.peaks)[lanes] = softmax.peaks[lanes]
        softmax.finish(queries.rows(y), queries.of(x.shares))


def attention_means(k: Kernel, means: Array, dy: Array, y: Array) -> None:
    """Σ dY ⊙ Y for each query, which is the mean of dY·Vᵀ under P."""
    for queries in held_blocks(k, y):
        for row in k.range(queries.length):
            rows = (queries.rows(array).row(row) for array in (dy, y))
            queries.of(means)[row] = dot(k, y.shape[3], *rows)


def attention_query_backward(
    k: Kernel, dquery: Array, dy: Array, means: Array, value: Array, scale: Float, x: AttentionOperands[Array]
) -> None:
    scores = Scores(k, scale, x)
    for queries, held in scores.holding(x.query):
        sums, gradients = held.sums(), held.load(queries.rows(dy))
        peaks, shares, mean = (held.numbers(queries.of(array)) for array in (x.peaks, x.shares, means))
        for keys, weights in scores.of_queries(queries, held):
            slopes = held.dots(gradients, keys.block(value))
            for row in k.range(keys.length):
                for lanes in held.vectors():
                    weight = exp_below_zero(weights.row(row)[lanes] - peaks[lanes], dy.base.dtype) * shares[lanes]
                    slopes.row(row)[lanes] = weight * (slopes.row(row)[lanes] - mean[lanes])
            held.add(sums, slopes, keys.block(x.key))
        held.store(queries.rows(dquery), sums, scale)


def attention_key_backward(
    k: Kernel,
    dkey: Array | None,
    dvalue: Array | None,
    dy: Array,
    means: Array | None,
    value: Array | None,
    scale: Float,
    x: AttentionOperands[Array],
) -> None:
    """`means` and the values are read only for `dkey`."""
    scores = Scores(k, scale, x)
    for keys, held in scores.holding(x.key):
        if dkey and value:
            key_sums, values = held.sums(), held.load(keys.rows(value))
        if dvalue:
            value_sums = held.sums()
        for queries, weights in scores.of_keys(keys, held):
            if dkey:
                slopes = held.dots(values, queries.block(dy))
            for row in k.range(queries.length):
                peak, share = queries.of(x.peaks)[row], queries.of(x.shares)[row]
                for lanes in held.vectors():
                    weight = exp_below_zero(weights.row(row)[lanes] - peak, dy.base.dtype) * share
                    weights.row(row)[lanes] = weight
                    if dkey and means:
                        slopes.row(row)[lanes] = weight * (slopes.row(row)[lanes] - queries.of(means)[row])
            if dkey:
                held.add(key_sums, slopes, queries.block(x.query))
            if dvalue:
                held.add(value_sums, weights, queries.block(dy))
        if dkey:
            held.store(keys.rows(dkey), key_sums, scale)
        if dvalue:
            held.store(keys.rows(dvalue), value_sums, k.scalar(1.0))
