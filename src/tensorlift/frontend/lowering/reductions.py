"""Lowerings of folds, norms and matrix products. They become primitives, which the rules recognise again."""

import math
import string
from collections.abc import Sequence
from functools import reduce

import torch

from tensorlift.frontend import ops
from tensorlift.frontend.graph import Node, apply
from tensorlift.frontend.lowering.layout import diagonal_offsets
from tensorlift.frontend.lowering.table import Result, Unlowerable, fixed_size, lowers
from tensorlift.frontend.ops import exp, log, reshape, rsqrt
from tensorlift.specs import Tokens, product

Axes = int | Sequence[int] | None


def _axes(x: Node, axes: Axes) -> list[int]:
    return [axes] if isinstance(axes, int) else list(axes or range(x.rank))


def _fold(op: str, x: Node, axes: Axes) -> Node:
    for axis in _axes(x, axes):
        x = ops.fold(op, x, axis)
    return x


def _count(x: Node, axes: Axes) -> int:
    return math.prod(fixed_size(x.shape[axis]) for axis in _axes(x, axes) if x.shape)


def _mean(x: Node, axes: Axes) -> Node:
    return _fold("sum", x, axes) / _count(x, axes)


def _softmax(x: Node, axis: int) -> Node:
    weights = exp(x - ops.fold("amax", x, axis))
    return weights / ops.fold("sum", weights, axis)


def _log_sum_exp(x: Node, axes: Axes) -> Node:
    peak = _fold("amax", x, axes)
    return log(_fold("sum", exp(x - peak), axes)) + peak


@lowers("sum")
def _sum(out: Result, x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    return reshape(_fold("sum", x, dim), out.shape)


@lowers("mean")
def _average(out: Result, x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    return reshape(_mean(x, dim), out.shape)


@lowers("amax", "max.default")
def _largest(out: Result, x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    return reshape(_fold("amax", x, dim), out.shape)


@lowers("amin", "min.default")
def _smallest(out: Result, x: Node, dim: Axes = None, keepdim: bool = False) -> Node:
    return -_largest(out, -x, dim)


@lowers("max.dim")
def _largest_and_index(out: Result, x: Node, dim: int, keepdim: bool = False) -> list[Node]:
    """A result left off the list is unlowerable."""
    return [_largest(out, x, dim)]


@lowers("var.correction")
def _variance(out: Result, x: Node, dim: Axes = None, correction: float | None = None, keepdim: bool = False) -> Node:
    freedom = _count(x, dim) - (1 if correction is None else correction)
    return reshape(_fold("sum", (x - _mean(x, dim)) ** 2, dim) / max(freedom, 0), out.shape)


@lowers("var.dim")
def _sample_variance(out: Result, x: Node, dim: Axes, unbiased: bool = True, keepdim: bool = False) -> Node:
    return _variance(out, x, dim, unbiased)


@lowers("linalg_vector_norm", "norm")
def _norm(out: Result, x: Node, order: float | None = 2, dim: Axes = None, keepdim: bool = False) -> Node:
    order = 2 if order is None else order
    if order == math.inf:
        return _largest(out, apply("abs", x), dim)
    if order <= 0:
        raise Unlowerable(f"its order is {order}")
    return reshape(_fold("sum", apply("abs", x) ** order, dim) ** (1 / order), out.shape)


@lowers("softmax", "_softmax", "_safe_softmax", "special_softmax")
def _softmax_op(out: Result, x: Node, dim: int, result_type: object = None) -> Node:
    return _softmax(x, dim)


@lowers("log_softmax", "_log_softmax")
def _log_softmax(out: Result, x: Node, dim: int, result_type: object = None) -> Node:
    return x - _log_sum_exp(x, dim)


@lowers("logsumexp")
def _logsumexp(out: Result, x: Node, dim: Axes, keepdim: bool = False) -> Node:
    return reshape(_log_sum_exp(x, dim), out.shape)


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
    out: Result,
    x: Node,
    shape: Sequence[int],
    weight: Node | None = None,
    bias: Node | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Node:
    return _normalised(x, len(shape), eps, weight, bias, centre=True)


@lowers("matmul", "mm.default", "bmm.default", "mv")
def _matmul(out: Result, x: Node, y: Node) -> Node:
    if x.rank == y.rank == 1:
        return _sum(out, x * y)
    left = ops.unsqueeze(x, 0) if x.rank == 1 else x
    return reshape(left @ (ops.unsqueeze(y, 1) if y.rank == 1 else y), out.shape)


@lowers("linear")
def _linear(out: Result, x: Node, weight: Node, bias: Node | None = None) -> Node:
    y = _matmul(out, x, ops.transpose(weight))
    return y if bias is None else y + bias


@lowers("addmm.default", "baddbmm.default")
def _add_product(out: Result, bias: Node, x: Node, y: Node, beta: float = 1, alpha: float = 1) -> Node:
    return (x @ y) * alpha + bias * beta if beta else (x @ y) * alpha


@lowers("einsum")
def _einsum(out: Result, equation: str, operands: Sequence[Node], path: object = None) -> Node:
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow or len(operands) > 2:
        raise Unlowerable("it has more than two operands, or an implicit result")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)

    def spelled(term: str, rank: int) -> str:
        return term.replace("...", spare[len(spare) - (rank - len(term) + 3) :])

    result = spelled(result, len(out.shape))
    labels = [spelled(term, x.rank) for term, x in zip(terms.split(","), operands, strict=True)]
    if any(len(set(label)) < len(label) for label in labels):
        raise Unlowerable("it takes a diagonal")
    summed = "".join(dict.fromkeys(letter for letter in "".join(labels) if letter not in result))

    def arranged(side: int, order: str) -> Node:
        x, label = operands[side], labels[side]
        moved = ops.permute(x, [label.index(letter) for letter in order if letter in label])
        return reshape(moved, [x.shape[label.index(letter)] if letter in label else 1 for letter in order])

    def own_axis(side: int) -> str:
        own = [letter for letter in result if letter in labels[side] and letter not in labels[1 - side]]
        tokens = [letter for letter in own if isinstance(operands[side].shape[labels[side].index(letter)], Tokens)]
        return "".join((tokens or own)[-1:])

    if len(operands) == 2 and summed and all(set(summed) <= set(label) for label in labels):
        row, col = own_axis(0), own_axis(1)
        if any(x.op == "embedding" and x.inputs[0].rank == 3 for x in operands):
            # One row meets each matrix that an id picked, so that row needs an axis of its own.
            row, col = (row or spare[0], col) if col else (row, spare[0])
        if row and col:
            batch = "".join(letter for letter in result if letter not in (row, col))
            left, right = arranged(0, batch + row + summed), arranged(1, batch + col + summed)
            left, right = (
                reshape(x, (*x.shape[: -len(summed)], product(x.shape[-len(summed) :]))) for x in (left, right)
            )
            if not set(batch) & set(labels[1]):
                right = reshape(right, right.shape[-2:])
            order = batch + row + col
            axes = sorted(range(len(order)), key=lambda axis: result.find(order[axis]))
            return reshape(ops.permute(left @ ops.transpose(right), axes), out.shape)
    y = reduce(Node.__mul__, (arranged(side, result + summed) for side in range(len(operands))))
    return _sum(out, y, list(range(-len(summed), 0))) if summed else y


@lowers("scaled_dot_product_attention")
def _attention(
    out: Result,
    q: Node,
    k: Node,
    v: Node,
    attn_mask: Node | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Node:
    def per_query_head(x: Node) -> Node:
        shared = ops.unsqueeze(x, -3)
        group = fixed_size(q.shape[-3]) // fixed_size(x.shape[-3])
        return reshape(ops.expand(shared, ops.resized(shared, -3, group)), ops.resized(x, -3, q.shape[-3]))

    if dropout_p:
        raise Unlowerable("its dropout is random")
    if enable_gqa:
        k, v = per_query_head(k), per_query_head(v)
    scores = (q @ ops.transpose(k)) * (fixed_size(q.shape[-1]) ** -0.5 if scale is None else scale)
    if is_causal:
        scores = ops.where(apply("le", diagonal_offsets(q, *scores.shape[-2:]), 0), scores, -math.inf)
    if attn_mask is not None:
        scores = ops.where(attn_mask, scores, -math.inf) if attn_mask.dtype == "bool" else scores + attn_mask
    return _softmax(scores, -1) @ v
