"""Builds changed copies of parts of a graph."""

import math
from collections.abc import Callable, Container, Sequence
from functools import cache

from tensorlift.frontend import ops
from tensorlift.frontend.graph import FOLD_OPS, MAP_OPS, Node, ancestors
from tensorlift.specs import Shape, Size, shape_at

# Stands for the token count where sizes are multiplied.
_A_PRIME = 1_000_003


class NotResizable(Exception):
    """An op on the way reads along the axis, or loses it."""


def rewritten(
    roots: Sequence[Node], change: Callable[[Node], Node | None], stop_at: Container[Node] = ()
) -> list[Node]:
    """`change` sees each node on its rewritten inputs, and may give one to stand in its place."""
    made: dict[Node, Node] = {}
    for node in ancestors(roots, stop_at):
        rebuilt = _rebuilt(node, node.inputs if node in stop_at else [made[x] for x in node.inputs], node.shape)
        made[node] = change(rebuilt) or rebuilt
    return [made[root] for root in roots]


def resized(root: Node, axis: int, size: Size, leaf: Callable[[Node, int], Node | None]) -> Node:
    """The root with other entries along one axis. The change moves back through the ops that treat each entry alike.

    It ends at the nodes, each with its own number for that axis, for which `leaf` gives a replacement.
    """

    @cache
    def visit(node: Node, axis: int) -> Node:
        if found := leaf(node, axis):
            return found
        pairs = zip(node.inputs, _input_axes(node, axis), strict=True)
        inputs = [x if own is None else visit(x, own) for x, own in pairs]
        return _rebuilt(node, inputs, tuple(ops.resized(node, axis, size)))

    return visit(root, axis % root.rank)


def _rebuilt(node: Node, inputs: Sequence[Node], shape: Shape) -> Node:
    node.graph.location, node.graph.dtype = node.location, node.dtype
    return (
        node
        if (tuple(inputs), shape) == (node.inputs, node.shape)
        else node.graph.node(node.op, inputs, shape, node.attr)
    )


def _input_axes(node: Node, axis: int) -> list[int | None]:
    """None for an input that is the same all along the axis."""

    def broadcast(x: Node) -> int | None:
        own = axis - node.rank + x.rank
        return own if own >= 0 and x.shape[own] != 1 else None

    def before(shape: Shape, axis: int) -> int:
        return math.prod(shape_at(shape[:axis], _A_PRIME))

    match node:
        case Node(op, inputs) if op in MAP_OPS or op == "expand":
            return list(map(broadcast, inputs))
        case Node("permute", _, axes):
            return [axes[axis]]
        case Node("reshape", (x,)):
            for own, size in enumerate(x.shape):
                if size == node.shape[axis] and before(x.shape, own) == before(node.shape, axis):
                    return [own]
        case Node("slice" | "take", _, (along, *_)) if along != axis:
            return [axis]
        case Node(op, inputs, along) if (op in FOLD_OPS or op == "concat") and along != axis:
            return [axis] * len(inputs)
        case Node("embedding", (_, ids)):
            return [None, axis] if axis < ids.rank else [axis - ids.rank + 1, None]
        case Node("gather"):
            return [None if axis == node.rank - 1 else axis, axis]
        case Node("matmul", (left, right)):
            return [
                None if axis == node.rank - 1 else broadcast(left),
                None if axis == node.rank - 2 else broadcast(right),
            ]
    raise NotResizable
