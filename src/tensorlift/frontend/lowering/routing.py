"""Lowerings of the ops that routers choose experts with."""

from tensorlift.frontend import ops
from tensorlift.frontend.graph import Node, Operand, apply
from tensorlift.frontend.lowering.layout import positions
from tensorlift.frontend.lowering.table import Unlowerable, fixed_size, lowers


def _along_last(axis: int, x: Node) -> None:
    fixed_size(x.shape[axis])
    if axis % x.rank != x.rank - 1:
        raise Unlowerable("it does not work along the last axis")


def _top_indices(x: Node, k: int) -> Node:
    indices = x.graph.node("top_k", (x,), ops.resized(x, -1, k), k)
    indices.dtype = "int64"
    return indices


@lowers("topk")
def _top_k(x: Node, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Node]:
    _along_last(dim, x)
    if k == 0:
        raise Unlowerable("it chooses nothing")
    indices = _top_indices(x if largest else -x, k)
    return [_gather(x, dim, indices), indices]


@lowers("gather")
def _gather(x: Node, dim: int, indices: Node, sparse_grad: bool = False) -> Node:
    _along_last(dim, x)
    if x.shape[:-1] != indices.shape[:-1]:
        raise Unlowerable("its indices cover only some of the rows")
    return x.graph.node("gather", (x, indices), indices.shape)


@lowers("scatter.value", "scatter.src")
def _scatter(x: Node, dim: int, indices: Node, source: Operand) -> Node:
    _along_last(dim, x)
    if indices.op != "top_k" or indices.only_input.shape != x.shape:
        raise Unlowerable("its indices are not a top k, so they might repeat")
    hits = apply("eq", ops.unsqueeze(indices, -2), ops.unsqueeze(positions(x, x.shape[-1]), -1))
    if isinstance(source, Node):
        if source.shape != indices.shape:
            raise Unlowerable("its source is larger than its indices")
        source = ops.reshape(ops.fold("sum", ops.where(hits, ops.unsqueeze(source, -2), 0), -1), x.shape)
    return ops.where(ops.reshape(ops.fold("amax", hits, -1), x.shape), source, x)
