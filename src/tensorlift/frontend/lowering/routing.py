"""Lowerings of the ops that routers choose experts with, and of what tracing a loop over experts leaves."""

from collections.abc import Sequence

from tensorlift.frontend import ops
from tensorlift.frontend.best_token import best_position
from tensorlift.frontend.canonical import fill_value
from tensorlift.frontend.experts.facts import are_distinct, candidates
from tensorlift.frontend.experts.proofs import PROOFS
from tensorlift.frontend.experts.sparsity import SELECTS
from tensorlift.frontend.graph import Node, Operand, ancestors, apply
from tensorlift.frontend.lowering.layout import positions
from tensorlift.frontend.lowering.reductions import largest
from tensorlift.frontend.lowering.table import Result, Unlowerable, fixed_size, lowers
from tensorlift.specs import Refusal, RefusedError, Tokens, token_axes


def _along_last(axis: int, x: Node) -> None:
    fixed_size(x.shape[axis])
    if axis % x.rank != x.rank - 1:
        raise Unlowerable("it does not work along the last axis")


def _top_indices(x: Node, k: int, largest: bool = True) -> Node:
    dtype, x.graph.dtype = x.graph.dtype, x.dtype
    indices = x.graph.node("top_k", (x if largest else -x,), ops.resized(x, -1, k), k)
    indices.dtype, x.graph.dtype = "int64", dtype
    return indices


@lowers("topk")
def _top_k(x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Node]:
    _along_last(dim, x)
    if k == 0:
        raise Unlowerable("it chooses nothing")
    indices = _top_indices(x, k, largest)
    return [_gather(x, dim, indices), indices]


def _best_index(out: Result, x: Node, dim: int | None, largest: bool) -> Node:
    if dim is None or not x.rank:
        raise Unlowerable("it does not work along the last axis")
    _along_last(dim, x)
    return ops.reshape(_top_indices(x, 1, largest), out.shape)


@lowers("argmax")
def _index_of_largest(out: Result, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    is_along_tokens = (x.shape, out.shape) == ((1, Tokens()), (1,)) and dim in (1, -1)
    if x.graph.is_encoder and is_along_tokens and "float" not in x.dtype:
        return best_position(x)
    return _best_index(out, x, dim, largest=True)


@lowers("argmin")
def _index_of_smallest(out: Result, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    return _best_index(out, x, dim, largest=False)


@lowers("max.dim")
def _largest_and_index(out: Result, x: Node, dim: int, keepdim: bool = False) -> list[Node]:
    """A result left off the list is unlowerable."""
    has_index = x.rank and dim % x.rank == x.rank - 1 and isinstance(x.shape[-1], int)
    return [largest(out, x, dim), *([_index_of_largest(out, x, dim)] if has_index else [])]


@lowers("one_hot")
def _one_hot(out: Result, ids: Node, classes: int) -> Node:
    return apply("eq", ops.unsqueeze(ids, -1), positions(ids, out.shape[-1]))


@lowers("gather")
def _gather(x: Node, dim: int, indices: Node, sparse_grad: bool = False) -> Node:
    size = fixed_size(x.shape[dim])
    if token_axes(indices.shape) and all(other == 1 for other in ops.resized(x, dim, 1)):
        return ops.embedding(ops.reshape(x, (size,)), indices)
    if ops.resized(x, dim, 1) != ops.resized(indices, dim, 1):
        raise Unlowerable("its indices cover only some of the rows")
    # Indices that are the same for a whole row stay recognisable as that.
    own = indices.only_input if indices.op == "expand" and indices.only_input.rank == x.rank else indices
    shape = ops.transpose(indices, dim, -1).shape
    moved = ops.transpose(x, dim, -1), ops.expand(ops.transpose(own, dim, -1), shape)
    return ops.transpose(x.graph.node("gather", moved, shape), dim, -1)


@lowers("scatter.value", "scatter.src")
def _scatter(x: Node, dim: int, indices: Node, source: Operand) -> Node:
    hits = _hits(x, dim, indices)
    if isinstance(source, Node):
        if not are_distinct(indices, -1):
            raise Unlowerable("its indices are not one top k, so they might repeat")
        source = _scattered(x, hits, indices, source)
    filler = fill_value(x)
    return ops.where(ops.reshape(ops.fold("amax", hits, -1), x.shape), source, x if filler is None else filler)


@lowers("scatter_add")
def _scatter_add(x: Node, dim: int, indices: Node, source: Node) -> Node:
    return x + _scattered(x, _hits(x, dim, indices), indices, source)


def _hits(x: Node, dim: int, indices: Node) -> Node:
    """[..., x's columns, the indices' columns]"""
    _along_last(dim, x)
    count = candidates(indices)
    if count is None or count > fixed_size(x.shape[-1]) or indices.shape[:-1] != x.shape[:-1]:
        raise Unlowerable("its indices are not a top k of such rows")
    return apply("eq", ops.unsqueeze(indices, -2), ops.unsqueeze(positions(x, x.shape[-1]), -1))


def _scattered(x: Node, hits: Node, indices: Node, source: Node) -> Node:
    if source.shape != indices.shape:
        raise Unlowerable("its source is larger than its indices")
    return ops.reshape(ops.fold("sum", ops.where(hits, ops.unsqueeze(source, -2), 0), -1), x.shape)


@lowers("tensorlift::selecting")
def _selecting(mask: Node) -> Node:
    mask.graph.facts[SELECTS, mask.only_input if mask.op == "expand" else mask] = True
    return mask


@lowers("tensorlift::claim")
def _claim(kind: str, operands: Sequence[Node], reason: str, advice: str, line: str) -> Node:
    if PROOFS[kind](*operands):
        return operands[0].graph.lift(0)
    # An op without a lowering hides what the proof would need.
    causes = [x for x in ancestors(operands) if x.op == "unlowered" and x.attr.reason]
    refusals = [Refusal(f"`{x.attr.op}` is not supported: {x.attr.reason}.", x.location) for x in causes]
    raise RefusedError([*refusals, Refusal(reason, line, "ExpertLinearSpec", advice)])
