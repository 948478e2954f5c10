"""Lowerings to scans: of a loop's markers, of running sums, and of shifts by a few tokens."""

from collections.abc import Sequence

from tensorlift.frontend import ops, scans
from tensorlift.frontend.graph import Node
from tensorlift.frontend.lowering.layout import move_axis
from tensorlift.frontend.lowering.table import Result, Unlowerable, lowers
from tensorlift.specs import Tokens, token_axes

# Each token of a shift is a state of its own.
MOST_SHIFT = 32


@lowers("tensorlift::at_token")
def _at_token(x: Node, axis: int, loop: int) -> Node:
    return scans.row_of(x, axis, loop)


@lowers("tensorlift::carried")
def _carried(initial: Node, loop: int, number: int) -> Node:
    return scans.carried(initial, loop, number)


@lowers("tensorlift::over_tokens")
def _over_tokens(
    out: Result, y: Node, states: Sequence[Node], following: Sequence[Node], like: Node, loop: int
) -> Node:
    return scans.over_tokens(y, dict(zip(states, following, strict=True)), out.shape[0], loop)


@lowers("cumsum")
def _running_sum(x: Node, dim: int) -> Node:
    return _running(x, dim, start=0)


@lowers("cumprod")
def _running_product(x: Node, dim: int) -> Node:
    return _running(x, dim, start=1)


def _running(x: Node, dim: int, start: int) -> Node:
    """A sum if it starts from 0, and otherwise a product."""
    if not x.rank or x.shape[axis := dim % x.rank] != Tokens() or x.fixed:
        raise Unlowerable("it does not run along the tokens")
    row = scans.row_of(x, axis, loop := (x, axis, start))
    before = scans.carried(ops.expand(x.graph.lift(start), row.shape), loop, 0)
    total = before * row if start else before + row
    return move_axis(scans.over_tokens(total, {before: total}, Tokens(), loop), 0, axis)


def as_shift(node: Node) -> Node:
    """A scan, if the node is a few fixed rows and then all but as many of the last tokens. Otherwise the node."""
    match node:
        case Node("concat", (*first, Node("slice", (x,), (axis, 0, 1)))) if axis == node.attr:
            skipped = 0
        case Node("slice", (Node("concat", (*first, x), axis),), (along, skipped, 1)) if along == axis:
            pass
        case _:
            return node
    if node.fixed or not node.shape[axis] == x.shape[axis] == Tokens() or any(token_axes(y.shape) for y in first):
        return node
    rows = [ops.narrow(y, axis, n, 1) for y in first for n in range(y.shape[axis])][skipped:]
    if not 0 < len(rows) <= MOST_SHIFT:
        return node
    present = scans.row_of(x, axis, node)
    waiting = [scans.carried(ops.reshape(row, present.shape), node, n) for n, row in enumerate(rows)]
    following = dict(zip(waiting, [*waiting[1:], present], strict=True))
    return move_axis(scans.over_tokens(waiting[0], following, Tokens(), node), 0, axis)
