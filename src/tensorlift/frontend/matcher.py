"""The one matcher. A pattern is a graph over variables, written with the same operators and made canonical too."""

from collections.abc import Iterator, Sequence

from tensorlift.frontend import canonical
from tensorlift.frontend.graph import FOLD_OPS, Graph, Node

Bindings = dict[Node, Node]

_PATTERNS = Graph(canonical.simplify)
_ASSOCIATIVE = ("add", "mul")


def variables(names: str) -> list[Node]:
    """Pattern nodes that match any tensor."""
    return [_PATTERNS.node("variable", (), (), name) for name in names.split()]


def scalars(names: str) -> list[Node]:
    """Pattern nodes that match any scalar constant."""
    return [_PATTERNS.node("scalar variable", (), (), name) for name in names.split()]


def row_sum(x: Node) -> Node:
    """Matches a sum along any axis. `Match.axis` checks that a match's folds agree."""
    return _PATTERNS.node("sum", (x,), ())


def row_max(x: Node) -> Node:
    return _PATTERNS.node("amax", (x,), ())


def matches(pattern: Node, node: Node, bound: Bindings | None = None) -> Iterator[Bindings]:
    """Every way in which the node has the pattern's form. Folds are bound as well as variables."""
    bound = bound or {}
    if pattern in bound:
        if bound[pattern] is node:
            yield bound
    elif pattern.op == "variable" or (pattern.op, node.op) == ("scalar variable", "scalar"):
        yield bound | {pattern: node}
    elif pattern.op != node.op:
        return
    elif pattern.op == "scalar":
        if pattern.attr == node.attr:
            yield bound
    elif pattern.op in _ASSOCIATIVE:
        # Structured terms go first, since they bind the variables that bare terms would have to guess.
        terms = sorted(_terms(pattern, pattern.op), key=lambda term: term.op == "variable")
        for operands in _cuts(node, node.op, len(terms)):
            yield from _match_all(terms, operands, bound, any_order=True)
    elif len(pattern.inputs) == len(node.inputs):
        fold = {pattern: node} if node.op in FOLD_OPS else {}
        yield from _match_all(pattern.inputs, node.inputs, bound | fold, any_order=False)


def _terms(pattern: Node, op: str) -> list[Node]:
    return [term for x in pattern.inputs for term in _terms(x, op)] if pattern.op == op else [pattern]


def _cuts(node: Node, op: str, count: int) -> Iterator[list[Node]]:
    """Every way to read the node as a sum, or a product, of exactly `count` nodes."""
    if count == 1:
        yield [node]
    elif node.op == op:
        left, right = node.inputs
        for share in range(1, count):
            for first in _cuts(left, op, share):
                yield from (first + second for second in _cuts(right, op, count - share))


def _match_all(patterns: Sequence[Node], nodes: Sequence[Node], bound: Bindings, any_order: bool) -> Iterator[Bindings]:
    if not patterns:
        yield bound
    for position, node in enumerate(nodes if any_order else nodes[:1]):
        others = [*nodes[:position], *nodes[position + 1 :]]
        for extended in matches(patterns[0], node, bound):
            yield from _match_all(patterns[1:], others, extended, any_order)
