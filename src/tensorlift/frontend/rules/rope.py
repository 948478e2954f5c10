"""Rotary position embedding."""

from collections.abc import Callable

import numpy as np

from tensorlift.frontend import ops
from tensorlift.frontend.evaluate import evaluate
from tensorlift.frontend.graph import LAYOUT_OPS, Node
from tensorlift.frontend.matcher import variables
from tensorlift.frontend.rule import Match, NearMiss, NoMatch, rule
from tensorlift.reference.rows import rotation_partners
from tensorlift.specs import RopeSpec, Shape, Symbol, product, shape_at

x, turned, first, second, cos, sin = variables("x turned first second cos sin")
rotated_pair = (first * cos - second * sin, second * cos + first * sin)


@rule("RopeSpec", "a RoPE", x * cos + turned * sin)
def whole_rows(match: Match) -> RopeSpec:
    """The spelling with rotate_half, or with any other way to turn the pairs."""
    rows, partner = match[x], match[turned]
    source = _rearranged_from(partner, rows)
    if source is None or partner is rows or not rows.shape == partner.shape == match.node.shape:
        raise NoMatch
    width = rows.shape[-1]
    if not isinstance(width, int) or width % 2 or match[cos].op == "scalar" or match[sin].op == "scalar":
        raise NoMatch
    # Give every element its own number, and see where the numbers go.
    positions = np.arange(min(2, match.context))
    shape = shape_at(source.shape, len(positions))
    numbers = {source: np.arange(1.0, np.prod(shape) + 1).reshape(shape)}
    before, after = (evaluate(node, numbers, positions) for node in (rows, partner))
    for interleaved in (False, True):
        partners, signs = rotation_partners(width, interleaved)
        if np.array_equal(after, before[..., partners] * signs):
            tables = match.operand(match[cos]), match.operand(match[sin])
            return RopeSpec(match.operand(rows, source), *tables, match.output(), interleaved)
    raise NearMiss("its second term does not turn each pair (a, b) into (−b, a)")


def _rearranged_from(node: Node, rows: Node) -> Node | None:
    """`rows`, or what it is a view of, if the node is made from that by layout ops and signs alone."""
    views = [rows]
    while views[-1].op in LAYOUT_OPS and len(views[-1].inputs) == 1:
        views.append(views[-1].only_input)

    def depth(part: Node) -> int | None:
        match part:
            case _ if part in views:
                return views.index(part)
            case Node("mul", (inner, Node("scalar", (), -1))):
                return depth(inner)
            case Node(op, inputs) if op in LAYOUT_OPS:
                depths = [depth(inner) for inner in inputs]
                return None if None in depths else max(d for d in depths if d is not None)
        return None

    deepest = depth(node)
    return None if deepest is None else views[deepest]


@rule("RopeSpec", "a RoPE", ops.concat(rotated_pair, 0))
def halves(match: Match) -> RopeSpec:
    """The spelling that rotates two halves and joins them."""
    if match.node.attr != match.node.rank - 1:
        raise NoMatch
    first_half, _ = match.node.inputs
    _pair_shape(match, first_half)
    return RopeSpec(*_joined(match, lambda a, b: ops.concat([a, b], -1)), match.output())


@rule("RopeSpec", "a RoPE", ops.concat([part.graph.node("reshape", (part,), (1,)) for part in rotated_pair], 0))
def neighbours(match: Match) -> RopeSpec:
    """The spelling that stacks rotated even and odd columns, which is also what complex multiplication becomes."""
    node = match.node
    even, _ = node.inputs
    shape = _pair_shape(match, even.only_input)
    if node.attr != node.rank - 1 or node.shape != (*shape, 2):
        raise NoMatch

    def interleave(a: Node, b: Node) -> Node:
        stacked = ops.concat([ops.unsqueeze(a, -1), ops.unsqueeze(b, -1)], -1)
        return ops.reshape(stacked, (*a.shape[:-1], product(stacked.shape[-2:])))

    rows, cosines, sines = _joined(match, interleave)
    y = match.output(match.operands[rows], lambda y: ops.reshape(y, node.shape))
    return RopeSpec(rows, cosines, sines, y, interleaved=True)


def _pair_shape(match: Match, part: Node) -> Shape:
    shape = part.shape
    if not shape or not isinstance(shape[-1], int) or not match[first].shape == match[second].shape == shape:
        raise NoMatch
    if any(match[table].shape[-1:] != shape[-1:] for table in (cos, sin)):
        raise NoMatch
    # The formula is symmetric in the rows and the tables.
    if match[first].fixed and not match[cos].fixed:
        raise NoMatch
    return shape


def _joined(match: Match, join: Callable[[Node, Node], Node]) -> tuple[Symbol, Symbol, Symbol]:
    def operand(a: Node, b: Node) -> Symbol:
        return match.operand(join(match[a], match[b]), match[a], match[b])

    return operand(first, second), operand(cos, cos), operand(sin, sin)


RULES = (whole_rows, halves, neighbours)
