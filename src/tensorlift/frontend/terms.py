"""The terms of what attention adds to its scores, and what can be told of one from its ops."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from itertools import product

from tensorlift.frontend import ops
from tensorlift.frontend.graph import LAYOUT_OPS, MAP_OPS, Node, ancestors
from tensorlift.frontend.pairs import is_pair
from tensorlift.frontend.rewriting import NotResizable, resized, rewritten
from tensorlift.frontend.rule import NearMiss
from tensorlift.frontend.rules.masks import HIDING
from tensorlift.frontend.scores import Addend, head_count, regrouped
from tensorlift.reference.pointwise import apply_map

# Each of them is tried as true and as false.
_MOST_KEY_OPERANDS = 4


def terms_of(addend: Addend) -> Iterator[Addend]:
    """Its sum, where a key that is filled with a hiding number counts as one that has that number added."""
    node, factor, heads = addend
    match node:
        case Node("expand", (inner,)):
            yield from terms_of(Addend(inner, factor, heads))
        case Node("reshape", (inner,)) if regrouped(node) is inner:
            for term in terms_of(Addend(inner, factor, inner.shape[:-2])):
                if head_count(term.node.shape[:-2]) > 1 and head_count(inner.shape[:-2]) < head_count(heads):
                    own = by_head(term)
                    term = Addend(ops.reshape(own, (*node.shape[:-2], *own.shape[1:])), 1, heads)
                yield term
        case Node("add", (first, second)) if second.op != "scalar":
            yield from (term for x in (first, second) for term in terms_of(Addend(x, factor, heads)))
        case Node("where", (shown, inner, Node("scalar", (), filler))) if (
            filler * factor <= HIDING and inner.op != "scalar"
        ):
            yield from (Addend(ops.where(shown, 0, filler), factor, heads), *terms_of(Addend(inner, factor, heads)))
        case Node("where", (hidden, Node("scalar", (), filler), inner)) if (
            filler * factor <= HIDING and inner.op != "scalar"
        ):
            yield from (Addend(ops.where(hidden, filler, 0), factor, heads), *terms_of(Addend(inner, factor, heads)))
        case _:
            yield addend


def fillers_of(term: Addend) -> list[float]:
    match term.node:
        case Node("where", (_, *choices)):
            return [x.attr * term.factor for x in choices if x.op == "scalar" and x.attr * term.factor <= HIDING]
    return []


def factors_of(node: Node) -> Iterator[Node]:
    if node.op == "mul" and not node.fixed:
        yield from (factor for x in node.inputs for factor in factors_of(x))
    else:
        yield node


def by_head(term: Addend) -> Node:
    node, factor, heads = term
    node.graph.dtype = "float32"
    pair = (1, 1, *node.shape)[-2:]
    if head_count(node.shape[:-2]) == 1:
        return ops.reshape(node, (1, *pair)) * factor
    return ops.reshape(ops.expand(node, (*heads, *pair)), (head_count(heads), *pair)) * factor


class _Operands:
    """Where the work for each pair of tokens starts: at what is fixed, or is not for pairs."""

    def __contains__(self, node: object) -> bool:
        return isinstance(node, Node) and (not is_pair(node) or (node.fixed and node.op != "expand"))


def pairs_and_operands(term: Node) -> list[Node]:
    return ancestors([term], stop_at=_Operands())


def operands_of(term: Node) -> list[Node]:
    return [x for x in pairs_and_operands(term) if x in _Operands()]


def with_pairs_replaced(term: Node, axis: int, size: int, replacement: Callable[[Node, int], Node]) -> Node:
    """Resizes one of the token axes, along which only fixed values for pairs may vary."""

    def leaf(x: Node, own_axis: int) -> Node | None:
        if not is_pair(x):
            raise NotResizable
        return ops.expand(replacement(x, own_axis), ops.resized(x, own_axis, size)) if x in _Operands() else None

    return resized(term, axis, size, leaf)


def fixed_pairs(term: Node) -> list[tuple[Node, int]]:
    """Each with its key axis."""
    found: list[tuple[Node, int]] = []

    def note(x: Node, axis: int) -> Node:
        found.append((x, axis))
        return x.graph.lift(0)

    with_pairs_replaced(term, -1, 1, note)
    return found


def reads_keys(term: Node) -> bool:
    """Whether it reads more of a key than its distance."""
    try:
        fixed_pairs(term)
    except NotResizable:
        return term.shape[-1] != 1
    return False


def own_mask(term: Node) -> Node:
    """The term's own mask: its most, whichever of the keys' values are true or false."""
    operands = operands_of(term)
    free = [x for x in operands if not x.fixed]
    if not any(is_pair(x) for x in operands):
        return term.graph.lift(0)
    if len(free) > _MOST_KEY_OPERANDS:
        raise NearMiss("its mask is none of causal, windowed and chunked")
    cases = (
        rewritten(
            [term], {x: ops.expand(x.graph.lift(t), x.shape) for x, t in zip(free, truths, strict=True)}.get, operands
        )[0]
        for truths in product((0, 1), repeat=len(free))
    )
    return reduce(ops.maximum, cases)


def possible_values(node: Node, depth: int = 12) -> set[float]:
    """What its numbers and truths can make of it, if every other value is 1."""
    if node.op == "scalar":
        return {node.attr}
    if node.dtype == "bool" or node.op in ("lt", "le", "eq"):
        return {0, 1}
    if not depth or node.op not in MAP_OPS | LAYOUT_OPS:
        return {0, 1} if "int" in node.dtype else {1}
    operands = [possible_values(x, depth - 1) for x in node.inputs]
    if node.op in LAYOUT_OPS:
        return set().union(*operands)
    values = {float(apply_map(node.op, *choice)) for choice in product(*operands)}
    ordered = sorted(value for value in values if not math.isnan(value))
    return {*ordered[:4], *ordered[-4:]}
