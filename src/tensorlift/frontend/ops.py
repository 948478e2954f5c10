"""The functions that lowerings and patterns are written in, beside the operators of `Node`."""

import math
from collections.abc import Iterable, Sequence
from functools import partial

from tensorlift.frontend.graph import Node, apply
from tensorlift.specs import Size, Tokens, token_axes
from tensorlift.specs.mixers import PoolOp

exp = partial(apply, "exp")
log = partial(apply, "log")
tanh = partial(apply, "tanh")
sigmoid = partial(apply, "sigmoid")
maximum = partial(apply, "max")
minimum = partial(apply, "min")
where = partial(apply, "where")  # of a condition, what it chooses, and what stands otherwise


def silu(x: Node) -> Node:
    return x * sigmoid(x)


def sqrt(x: Node) -> Node:
    return x**0.5


def rsqrt(x: Node) -> Node:
    return x**-0.5


def unless_infinite(x: Node, otherwise: Node) -> Node:
    return where(apply("eq", apply("abs", x), math.inf), x, otherwise)


def fold(op: str, x: Node, axis: int) -> Node:
    if not x.shape:
        return x
    axis %= x.rank
    return x.graph.node(op, (x,), resized(x, axis, 1), axis)


def can_pool(x: Node, axis: int) -> bool:
    """Whether the axis is an encoder's tokens, and the only one that counts them."""
    return x.graph.is_encoder and len(token_axes(x.shape)) == 1 and x.shape[axis] == Tokens()


def pool(op: PoolOp, x: Node) -> Node:
    (axis,) = token_axes(x.shape)
    return x.graph.node("pool", (x,), resized(x, axis, 1), op)


def resized(x: Node, axis: int, size: Size) -> list[Size]:
    shape = list(x.shape)
    shape[axis] = size
    return shape


def reshape(x: Node, shape: Iterable[Size]) -> Node:
    return x.graph.node("reshape", (x,), shape)


def unsqueeze(x: Node, axis: int) -> Node:
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def expand(x: Node, shape: Iterable[Size]) -> Node:
    return x.graph.node("expand", (x,), shape)


def permute(x: Node, axes: Iterable[int]) -> Node:
    axes = tuple(axis % x.rank for axis in axes)
    return x.graph.node("permute", (x,), (x.shape[axis] for axis in axes), axes)


def transpose(x: Node, first: int = -2, second: int = -1) -> Node:
    if x.rank < 2:
        return x
    axes = list(range(x.rank))
    axes[first], axes[second] = axes[second], axes[first]
    return permute(x, axes)


def narrow(x: Node, axis: int, start: int, count: Size, step: int = 1) -> Node:
    axis %= x.rank
    return x.graph.node("slice", (x,), resized(x, axis, count), (axis, start, step))


def take(x: Node, axis: int, indices: Iterable[int]) -> Node:
    axis, indices = axis % x.rank, tuple(indices)
    return x.graph.node("take", (x,), resized(x, axis, len(indices)), (axis, indices))


def concat(parts: Sequence[Node], axis: int) -> Node:
    axis %= max(1, parts[0].rank)
    sizes = [part.shape[axis] for part in parts if part.shape]
    times = sum(size.times for size in sizes if isinstance(size, Tokens))
    plus = sum(size.plus if isinstance(size, Tokens) else size for size in sizes)
    # Patterns have no shapes.
    shape = resized(parts[0], axis, Tokens(times, plus) if times else plus) if sizes else ()
    return parts[0].graph.node("concat", parts, shape, axis)


def embedding(table: Node, ids: Node) -> Node:
    return table.graph.node("embedding", (table, ids), (*ids.shape, *table.shape[1:]))
