"""Lowerings of matrix products, of sliding windows, and of attention, which the rules recognise again."""

import math
import string
from collections.abc import Sequence
from functools import reduce

from tensorlift.frontend import ops
from tensorlift.frontend.graph import Node, apply, lookups
from tensorlift.frontend.lowering.layout import diagonal_offsets
from tensorlift.frontend.lowering.reductions import fold_axes, softmax
from tensorlift.frontend.lowering.scans import as_shift
from tensorlift.frontend.lowering.table import Result, Unlowerable, fixed_size, lowers
from tensorlift.frontend.ops import reshape
from tensorlift.specs import Tokens, product, token_axes


@lowers("matmul", "mm.default", "bmm.default", "mv")
def _matmul(out: Result, x: Node, y: Node) -> Node:
    if x.rank == y.rank == 1:
        return reshape(ops.fold("sum", x * y, 0), out.shape)
    if x.rank == 2 and not token_axes(x.shape) and token_axes(y.shape) == [y.rank - 1] and y.rank > 1:
        return ops.transpose(ops.transpose(y) @ ops.transpose(x))  # A linear layer, with a column for each token.
    left = ops.unsqueeze(x, 0) if x.rank == 1 else x
    return reshape(left @ (ops.unsqueeze(y, 1) if y.rank == 1 else y), out.shape)


@lowers("linear")
def _linear(out: Result, x: Node, weight: Node, bias: Node | None = None) -> Node:
    y = _matmul(out, x, ops.transpose(weight))
    return y if bias is None else y + bias


@lowers("addmm.default", "baddbmm.default")
def _add_product(bias: Node, x: Node, y: Node, beta: float = 1, alpha: float = 1) -> Node:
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
        if any(table.rank == 3 for _, table, _ in lookups(operands)):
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
    return reshape(fold_axes("sum", y, range(-len(summed), 0)), out.shape) if summed else y


@lowers("unfold")
def _windows(out: Result, x: Node, axis: int, size: int, step: int) -> Node:
    """Along tokens that were padded in front, each place in a window is a shift."""
    axis, count = axis % x.rank, out.shape[axis % x.rank]
    if isinstance(count, int):
        places = [ops.narrow(x, axis, place, count, step) for place in range(size)]
    elif x.op == "concat" and x.attr == axis and x.inputs[-1].shape[axis] == count and step == 1:
        places = [*(as_shift(ops.narrow(x, axis, place, count)) for place in range(size - 1)), x.inputs[-1]]
    else:
        raise Unlowerable("it mixes tokens, and its input is not padded in front by a window less one")
    return ops.concat([ops.unsqueeze(place, -1) for place in places], -1)


@lowers("scaled_dot_product_attention")
def _attention(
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
    return softmax(scores, -1) @ v
