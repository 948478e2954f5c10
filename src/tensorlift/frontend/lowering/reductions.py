"""Lowerings of folds and norms. They become primitives, which the rules recognise again."""

import math
from collections.abc import Sequence

import torch

from tensorlift.frontend import ops
from tensorlift.frontend.experts.facts import is_truth
from tensorlift.frontend.graph import Node, apply
from tensorlift.frontend.lowering.table import Result, Unlowerable, fixed_size, lowers
from tensorlift.frontend.ops import exp, log, reshape, rsqrt
from tensorlift.specs.generic import FoldOp

Axes = int | Sequence[int] | None


def _axes(x: Node, axes: Axes) -> list[int]:
    return [axes] if isinstance(axes, int) else list(axes or range(x.rank))


def fold_axes(op: FoldOp, x: Node, axes: Axes) -> Node:
    for axis in _axes(x, axes):
        x = ops.pool(op, x) if ops.can_pool(x, axis) else ops.fold(op, x, axis)
    return x


def _count(x: Node, axes: Axes) -> int:
    return math.prod(fixed_size(x.shape[axis]) for axis in _axes(x, axes) if x.shape)


def _mean(x: Node, axes: Axes) -> Node:
    if any(ops.can_pool(x, axis) for axis in _axes(x, axes)):
        x = ops.pool("mean", x)
        if all(x.shape[axis] == 1 for axis in _axes(x, axes)):
            return x
    return fold_axes("sum", x, axes) / _count(x, axes)


def softmax(x: Node, axis: int) -> Node:
    weights = exp(x - ops.fold("amax", x, axis))
    return weights / ops.fold("sum", weights, axis)


def _log_sum_exp(x: Node, axes: Axes) -> Node:
    row_max = fold_axes("amax", x, axes)
    return log(fold_axes("sum", exp(x - row_max), axes)) + row_max


@lowers("sum")
def _sum(out: Result, x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    return reshape(fold_axes("sum", x, dim), out.shape)


@lowers("mean")
def _average(out: Result, x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    return reshape(_mean(x, dim), out.shape)


@lowers("amax", "max.default")
def largest(out: Result, x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    return reshape(fold_axes("amax", x, dim), out.shape)


@lowers("amin", "min.default")
def _smallest(out: Result, x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    return -largest(out, -x, dim)


@lowers("any")
def _any(out: Result, x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    return largest(out, x if is_truth(x) else 1 - apply("eq", x, 0), dim)


@lowers("all")
def _all(out: Result, x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    return 1 - largest(out, apply("eq", x, 0), dim)


@lowers("count_nonzero")
def _count_nonzero(out: Result, x: Node, dim: Axes = None) -> Node:
    return _sum(out, 1 - apply("eq", x, 0), dim)


@lowers("var.correction")
def _variance(out: Result, x: Node, dim: Axes = None, correction: float | None = None, keepdim: bool = False) -> Node:
    freedom = _count(x, dim) - (1 if correction is None else correction)
    return reshape(fold_axes("sum", (x - _mean(x, dim)) ** 2, dim) / max(freedom, 0), out.shape)


@lowers("var.dim")
def _sample_variance(out: Result, x: Node, dim: Axes, unbiased: bool = True, keepdim: bool = False) -> Node:
    return _variance(out, x, dim, unbiased)


@lowers("linalg_vector_norm", "norm")
def _norm(out: Result, x: Node, order: float | None = 2, dim: Axes = None, keepdim: bool = False) -> Node:
    order = 2 if order is None else order
    if order == math.inf:
        return largest(out, apply("abs", x), dim)
    if order <= 0:
        raise Unlowerable(f"its order is {order}")
    return reshape(fold_axes("sum", apply("abs", x) ** order, dim) ** (1 / order), out.shape)


@lowers("softmax", "_softmax", "_safe_softmax", "special_softmax")
def _softmax_op(x: Node, dim: int, result_type: object = None) -> Node:
    return softmax(x, dim)


@lowers("log_softmax", "_log_softmax")
def _log_softmax(x: Node, dim: int, result_type: object = None) -> Node:
    return x - _log_sum_exp(x, dim)


@lowers("logsumexp")
def _logsumexp(out: Result, x: Node, dim: Axes, keepdim: bool = False) -> Node:
    """An infinite maximum is the result, as in a row that is all masked. Subtracting it would give NaN."""
    return reshape(ops.unless_infinite(fold_axes("amax", x, dim), _log_sum_exp(x, dim)), out.shape)


def _normalised(x: Node, axes: int, eps: float, weight: Node | None, bias: Node | None, centre: bool) -> Node:
    cols = _count(x, list(range(-axes, 0)))
    rows = reshape(x, (*x.shape[:-axes], cols))
    rows = rows - _mean(rows, -1) if centre else rows
    y = rows * rsqrt(_mean(rows**2, -1) + eps)
    y = y if weight is None else y * reshape(weight, (cols,))
    return reshape(y if bias is None else y + reshape(bias, (cols,)), x.shape)


@lowers("rms_norm")
def _rms_norm(out: Result, x: Node, shape: Sequence[int], weight: Node | None = None, eps: float | None = None) -> Node:
    if eps is None:
        # PyTorch takes the epsilon of the type that it computes in, which is never a 16-bit one.
        eps = torch.finfo(torch.float64 if out.dtype == "float64" else torch.float32).eps
    return _normalised(x, len(shape), eps, weight, None, centre=False)


@lowers("layer_norm")
def _layer_norm(
    x: Node,
    shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Node:
    return _normalised(x, len(shape), eps, weight, bias, centre=True)
