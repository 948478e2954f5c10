"""Makes a scan of one traced turn of a loop over tokens.

Only what needs the state stays in the body. The rest is computed for all tokens at once, before or after the scan,
where rules can recognise it. So are a linear layer on a token's row, and a norm of its output.
"""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple, cast

from tensorlift.frontend import ops
from tensorlift.frontend.experts.facts import is_truth
from tensorlift.frontend.graph import FOLD_OPS, LAYOUT_OPS, MAP_OPS, Graph, Node, Unlowered, ancestors, apply
from tensorlift.frontend.rule import generic_spec, symbol_of
from tensorlift.specs import ScanBody, Size, shape_at, token_axes
from tensorlift.specs.scan import BodySpec

_AFTER_THE_LOOP = (
    "code after the loop reads what its last token left, which no earlier token can know. "
    "Keep each token's value in a list, and stack that"
)


class _Marker(NamedTuple):
    loop: Hashable
    state: int | None  # None for a token's row


class _Unscannable(Exception):
    def __init__(self, node: Node, reason: str) -> None:
        self.node, self.reason = node, reason


def row_of(x: Node, axis: int, loop: Hashable) -> Node:
    """The present token's. A large product of smaller tensors is left to the body, so that it is never stored."""
    shape = (*x.shape[:axis], *x.shape[axis + 1 :])
    if x.op in MAP_OPS and _grows(x) and token_axes(x.shape) == [axis]:
        operands = (y if y.op == "scalar" else _with_rank(y, x.rank) for y in x.inputs)
        return apply(x.op, *(row_of(y, axis, loop) if token_axes(y.shape) else _without(y, axis) for y in operands))
    return _marked(ops.permute(x, (axis, *(other for other in range(x.rank) if other != axis))), shape, loop, None)


def carried(initial: Node, loop: Hashable, number: int) -> Node:
    """A state, as the present token finds it."""
    return _marked(initial, initial.shape, loop, number)


def over_tokens(output: Node, following: dict[Node, Node], tokens: Size, loop: Hashable) -> Node:
    """[tokens, ...]: each token's output. `following` gives the next value of each carried state."""
    graph = output.graph
    location, dtype = graph.location, graph.dtype
    try:
        return _Turn(output, following, tokens, loop).for_all_tokens()
    except _Unscannable as refused:
        graph.location = refused.node.location
        name = refused.node.attr.op if refused.node.op == "unlowered" else refused.node.op
        return graph.node("unlowered", (), (tokens, *output.shape), Unlowered(name, refused.reason, refused.node.index))
    finally:
        graph.location, graph.dtype = location, dtype


def _marked(x: Node, shape: Sequence[Size], loop: Hashable, state: int | None) -> Node:
    """A marker that is still read when the scans have been made is refused like any op that has no lowering."""
    marker = x.graph.node("unlowered", (x,), shape, Unlowered("for", _AFTER_THE_LOOP, _Marker(loop, state)))
    x.graph.facts.setdefault((_marked, loop), marker.index)
    return marker


def _size(node: Node) -> int:
    return math.prod(shape_at(node.shape, 1))


def _grows(x: Node, depth: int = 6) -> bool:
    """Whether it has more values for each token than all that it is made from."""
    varying = [y for y in x.inputs if token_axes(y.shape)]
    is_map = x.op in MAP_OPS and depth > 0
    return is_map and bool(varying) and all(_size(y) < _size(x) or _grows(y, depth - 1) for y in varying)


def _may_overflow(node: Node) -> bool:
    """Kernels hold integers as float32. That is exact for a count, which moves by at most one at a time."""
    if "int" not in node.dtype or node.op not in ("add", "mul", "pow", "sum", "matmul"):
        return False
    is_count = node.op in ("add", "mul") and any(map(_is_at_most_one, node.inputs))
    return not (is_count and node.dtype in ("int32", "int64"))


def _is_at_most_one(x: Node) -> bool:
    if x.op in LAYOUT_OPS:
        return all(map(_is_at_most_one, x.inputs))
    return abs(x.attr) <= 1 if x.op == "scalar" else x.dtype == "bool" or is_truth(x)


def _with_rank(x: Node, rank: int, kept: int = 0) -> Node:
    """As broadcasting sees it, behind its first `kept` axes."""
    return ops.reshape(x, (*x.shape[:kept], *[1] * (rank - x.rank), *x.shape[kept:]))


def _without(x: Node, axis: int) -> Node:
    return x if x.op == "scalar" else ops.reshape(x, (*x.shape[:axis], *x.shape[axis + 1 :]))


def _sum_of_products(left: Node, right: Node, shape: Sequence[Size]) -> Node:
    terms = ops.unsqueeze(left, -2) * ops.unsqueeze(ops.transpose(right), -3)
    return ops.reshape(ops.fold("sum", terms, -1), shape)


class _Turn:
    def __init__(self, output: Node, following: dict[Node, Node], tokens: Size, loop: Hashable) -> None:
        self._output, self._following, self._tokens, self._loop = output, following, tokens, loop
        self._first = output.graph.facts.get((_marked, loop), math.inf)
        # What differs from token to token, what reads the state, and what the body computes to save memory.
        self._varying: set[Node] = set()
        self._stateful: set[Node] = set()
        self._grown: set[Node] = set()
        self._lifted: dict[Node, Node] = {}
        for node in ancestors([output, *following.values()], stop_at=self):
            self._classify(node)

    def __contains__(self, node: object) -> bool:
        """Whether the turn's own nodes end here."""
        return isinstance(node, Node) and (node.index < self._first or self._marker(node) is not None)

    def _marker(self, node: Node) -> _Marker | None:
        identity = node.attr.identity if node.op == "unlowered" else None
        return identity if isinstance(identity, _Marker) and identity.loop == self._loop else None

    def _classify(self, node: Node) -> None:
        marker, varying = self._marker(node), self._varying.intersection(node.inputs)
        if not (marker or varying):
            return
        if not marker and node.op == "unlowered":
            raise _Unscannable(node, node.attr.reason or "its size depends on the token's position")
        self._varying.add(node)
        if marker.state is not None if marker else self._stateful & varying:
            self._stateful.add(node)
        elif not marker and (node.op in MAP_OPS | LAYOUT_OPS or (node.op == "matmul" and len(varying) == 2)):
            is_larger = node.op != "concat" and all(_size(x) < _size(node) for x in varying)
            if is_larger or self._grown & varying:
                self._grown.add(node)

    def for_all_tokens(self) -> Node:
        if self._output in self._stateful:
            cut = self._cut()
            self._lifted[cut] = self._scan(cut)
        return self._lift(self._output)

    def _cut(self) -> Node:
        """The smallest value that the whole output depends on the state through, and the earliest of those."""
        recurrent = set(ancestors(self._following.values(), stop_at=self))
        frontier, candidates = {self._output}, []
        while True:
            frontier.remove(node := max(frontier, key=lambda x: x.index))
            if not frontier:
                candidates.append(node)
            if node in recurrent or self._marker(node):
                return min(reversed(candidates), key=_size)
            frontier |= self._stateful.intersection(node.inputs)

    def _lift(self, root: Node) -> Node:
        """[tokens, ...]"""
        if root not in self._varying:
            return ops.expand(root, (self._tokens, *root.shape))
        ends = {x for x in ancestors([root], stop_at=self) if x in self._lifted or x in self}
        for node in ancestors([root], stop_at=ends):
            if node in self._varying and node not in self._lifted:
                node.graph.location, node.graph.dtype = node.location, node.dtype
                self._lifted[node] = node.only_input if self._marker(node) else self._batched(node)
        return self._lifted[root]

    def _batched(self, node: Node) -> Node:
        shape, graph = (self._tokens, *node.shape), node.graph

        def aligned(x: Node) -> Node:
            return _with_rank(self._lifted[x], len(shape), kept=1) if x in self._varying else x

        match node:
            case Node(op, inputs) if op in MAP_OPS:
                return apply(op, *map(aligned, inputs))
            case Node("matmul", (matrix, x)) if matrix not in self._varying and matrix.rank == 2:
                return ops.transpose(ops.transpose(aligned(x)) @ ops.transpose(matrix))
            case Node("matmul", (left, right)) if right in self._varying:
                return _sum_of_products(aligned(left), aligned(right), shape)
            case Node("matmul", (left, right)):
                return aligned(left) @ aligned(right)
            case Node("expand", (x,)):
                return ops.expand(aligned(x), shape)
            case Node("embedding", (table, ids)) if table not in self._varying:
                return ops.embedding(table, self._lifted[ids])
            case Node("reshape" | "top_k" | "gather", _, attr):
                pass
            case Node("sum" | "amax" | "concat", _, axis):
                attr = axis + 1
            case Node("slice" | "take", _, (axis, *rest)):
                attr = (axis + 1, *rest)
            case Node("permute", _, axes):
                attr = (0, *(axis + 1 for axis in axes))
            case _:
                raise _Unscannable(node, "it cannot be part of a loop over tokens. Move it before or after the loop")
        return graph.node(node.op, map(self._lift, node.inputs), shape, attr)

    def _scan(self, output: Node) -> Node:
        inside = (self._stateful | self._grown) - self._following.keys()
        edge = ({x for node in inside for x in node.inputs} | {output, *self._following.values()}) - inside
        # Only the states that the output reads, or that those read.
        states: list[Node] = []
        while True:
            nodes = ancestors([output, *(self._following[x] for x in states)], stop_at=edge)
            if states == (states := [x for x in nodes if x in self._following]):
                break
        if paired := [x for x in nodes if token_axes(x.shape)]:
            raise _Unscannable(paired[-1], "the loop's state meets all the tokens. Index them by the loop's own index")
        self._check_integers([x for x in nodes if x in inside], states, output)
        body = _Body(states)
        for node in nodes:
            if node in inside:
                body.add(node)
        made = body.finished([self._following[x] for x in states], output)
        operands = [self._lift(x) if x in self._varying else x for x in body.operands]
        graph = output.graph
        graph.location, graph.dtype = output.location, output.dtype
        return graph.node("scan", (*operands, *(x.only_input for x in states)), (self._tokens, *output.shape), made)

    def _check_integers(self, computed: list[Node], states: list[Node], output: Node) -> None:
        """A plain running sum is left to `integers.py`, which knows the range of its terms."""
        is_one_op = computed == [self._following[x] for x in states] == [output]
        terms = [x for x in output.inputs if x.op != "scalar" and x not in states]
        if is_one_op and output.op == "add" and terms:
            return
        if overflowing := next(filter(_may_overflow, computed), None):
            reason = "this integer may grow too large to be exact in float32. Count in steps of one, or use floats"
            raise _Unscannable(overflowing, reason)


class _Body:
    """A graph of its own, of maps, folds along the last axis, and layouts that strides can express."""

    def __init__(self, states: list[Node]) -> None:
        self._graph = Graph(lambda node: None)
        self._nodes = {x: self._graph.node("input", (), x.shape, f"state{n}") for n, x in enumerate(states)}
        self._states = list(self._nodes.values())
        self.operands: list[Node] = []

    def _own(self, node: Node) -> Node:
        if node not in self._nodes:
            self._nodes[node] = self._graph.node("input", (), node.shape, f"operand{len(self.operands)}")
            self.operands.append(node)
        return self._nodes[node]

    def add(self, node: Node) -> None:
        match node:
            case Node(op, inputs) if op in MAP_OPS:
                own = apply(
                    op, *(x.attr if x.op == "scalar" and math.isfinite(x.attr) else self._own(x) for x in inputs)
                )
            case Node(op, (x,), axis) if op in FOLD_OPS:
                own = ops.transpose(ops.fold(op, ops.transpose(self._own(x), axis, -1), -1), axis, -1)
            case Node("matmul", (left, right)):
                own = _sum_of_products(self._own(left), self._own(right), node.shape)
            case Node("take", (x,), (axis, indices)):
                own = ops.concat([ops.narrow(self._own(x), axis, index, 1) for index in indices], axis)
            case Node(op, inputs, attr) if op in LAYOUT_OPS:
                own = self._graph.node(op, map(self._own, inputs), node.shape, attr)
            case _:
                raise _Unscannable(node, "a loop's state may go only through pointwise ops, sums, products and views")
        self._nodes[node] = own

    def finished(self, following: list[Node], output: Node) -> ScanBody:
        *next_states, result = results = [self._own(x) for x in (*following, output)]
        operands = [self._nodes[x] for x in self.operands]
        nodes = [x for x in ancestors([*results, *operands, *self._states]) if x.op != "scalar"]
        return ScanBody(
            shapes=tuple((symbol_of(x), shape_at(x.shape, 0)) for x in nodes),
            operands=tuple(map(symbol_of, operands)),
            states=tuple(map(symbol_of, self._states)),
            specs=tuple(cast(BodySpec, generic_spec(x)) for x in nodes if x.inputs),
            next_states=tuple(map(symbol_of, next_states)),
            output=symbol_of(result),
        )
