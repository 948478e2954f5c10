"""Softmax attention and its gradients, without a matrix of scores.

    S = scale·Q·Kᵀ + bias      P = softmax(S)      Y = P·V
    dV = Pᵀ·dY      dS = P ⊙ (dY·Vᵀ − Σ dY ⊙ Y)      dQ = scale·dS·K      dK = scale·dSᵀ·Q

The gradient of the queries and those of the keys and values each have a kernel that finds P again. That takes seven
products in place of five, but no two threads add to one sum, so any number of them gives the same bits.
"""

import numpy as np

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import exp2
from tensorlift.backends.cpu.kernels.page_softmax import BITS_PER_NAT
from tensorlift.backends.cpu.ops.arrays import Array
from tensorlift.backends.cpu.ops.attention_blocks import held_blocks
from tensorlift.backends.cpu.ops.attention_scores import AttentionOperands, Scores
from tensorlift.backends.cpu.ops.matrices import dot
from tensorlift.backends.cpu.values import Float, Variable

# The peak of no scores. A mask may hold this very number, so scores stay in nats until their peak is taken off.
_LOWEST = float(np.finfo(np.float32).min)


def attention(k: Kernel, y: Array, value: Array, scale: Float, x: AttentionOperands[Array]) -> None:
    """Writes `peaks` and `shares` too. A query that sees no key gives zeros."""
    scores = Scores(k, scale, x)
    for queries, held in scores.holding(x.query):
        sums, peaks, totals, kept = held.sums(), held.filled(_LOWEST), held.filled(0.0), held.filled(0.0)
        for keys, weights in scores.of_queries(queries, held):
            for panel in held.panels():
                highest = [Variable(peaks[lanes]) for lanes in panel]
                for row in k.range(keys.length):
                    for peak, lanes in zip(highest, panel, strict=True):
                        peak.value = peak.value.max(weights.row(row)[lanes])
                for peak, lanes in zip(highest, panel, strict=True):
                    kept[lanes] = _exp(peaks[lanes] - peak.value)
                    peaks[lanes] = peak.value
                running = [Variable(totals[lanes] * kept[lanes]) for lanes in panel]
                for row in k.range(keys.length):
                    for total, peak, lanes in zip(running, highest, panel, strict=True):
                        weights.row(row)[lanes] = weight = _exp(weights.row(row)[lanes] - peak.value, y.base.dtype)
                        total.value += weight
                for total, lanes in zip(running, panel, strict=True):
                    totals[lanes] = total.value
            held.add(sums, weights, value, keys, kept)
        for lanes in k.vectors(queries.length):
            queries.of(x.peaks)[lanes] = peaks[lanes]
            queries.of(x.shares)[lanes] = totals[lanes].equals(0.0).select(0.0, 1.0 / totals[lanes])
        held.store(y, sums, queries.of(x.shares))


def attention_means(k: Kernel, means: Array, dy: Array, y: Array) -> None:
    """Σ dY ⊙ Y for each query, which is the mean of dY·Vᵀ under P."""
    for queries in held_blocks(k, y):
        for row in k.range(queries.length):
            rows = (queries.factor(array, True).at(row, 0) for array in (dy, y))
            queries.of(means)[row] = dot(k, y.shape[3], *rows)


def attention_query_backward(
    k: Kernel, dquery: Array, dy: Array, means: Array, value: Array, scale: Float, x: AttentionOperands[Array]
) -> None:
    scores = Scores(k, scale, x)
    for queries, held in scores.holding(x.query):
        sums, gradients = held.sums(), held.load(dy)
        peaks, shares, mean = (held.numbers(array) for array in (x.peaks, x.shares, means))
        for keys, weights in scores.of_queries(queries, held):
            slopes = held.dots(gradients, value, keys)
            for row in k.range(keys.length):
                for lanes in held.vectors():
                    weight = _exp(weights.row(row)[lanes] - peaks[lanes], dy.base.dtype) * shares[lanes]
                    slopes.row(row)[lanes] = weight * (slopes.row(row)[lanes] - mean[lanes])
            held.add(sums, slopes, x.key, keys)
        held.store(dquery, sums, scale)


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
            key_sums, values = held.sums(), held.load(value)
        if dvalue:
            value_sums = held.sums()
        for queries, weights in scores.of_keys(keys, held):
            if dkey:
                slopes = held.dots(values, dy, queries)
            for row in k.range(queries.length):
                peak, share = queries.of(x.peaks)[row], queries.of(x.shares)[row]
                for lanes in held.vectors():
                    weights.row(row)[lanes] = weight = _exp(weights.row(row)[lanes] - peak, dy.base.dtype) * share
                    if dkey and means:
                        slopes.row(row)[lanes] = weight * (slopes.row(row)[lanes] - queries.of(means)[row])
            if dkey:
                held.add(key_sums, slopes, x.query, queries)
            if dvalue:
                held.add(value_sums, weights, dy, queries)
        if dkey:
            held.store(dkey, key_sums, scale)
        if dvalue:
            held.store(dvalue, value_sums, k.scalar(1.0))


def _exp(x: Float, dtype: str = "float32") -> Float:
    return exp2(x * BITS_PER_NAT, dtype)
