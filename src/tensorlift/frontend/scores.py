"""Takes attention's weights apart: a softmax of a product that is scaled, capped, and then added to."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from tensorlift.frontend import ops
from tensorlift.frontend.graph import FOLD_OPS, MAP_OPS, Node, apply
from tensorlift.frontend.matcher import matches, row_max, variables
from tensorlift.frontend.rule import NearMiss, NoMatch
from tensorlift.frontend.rules import softmax
from tensorlift.frontend.rules.masks import HIDING, SURELY_HIDING
from tensorlift.specs import Shape, token_axes

(_logits,) = variables("logits")


class Addend(NamedTuple):
    """`factor` times a node that broadcasts against scores whose heads have this shape."""

    node: Node
    factor: float
    heads: Shape


@dataclass
class Scores:
    """scores = softcap·tanh(scale·product/softcap) + Σ addends."""

    product: Node
    scale: float
    softcap: float | None
    addends: list[Addend]

    @property
    def fixed_sum(self) -> Node:
        """Of addends that are the same in every head."""
        return sum((x.node * x.factor for x in self.addends if x.node.fixed), self.product.graph.lift(0))


def head_count(batch: Shape) -> int:
    return math.prod(size for size in batch if isinstance(size, int))


def regrouped(node: Node) -> Node:
    """Looks through a reshape that only regroups the heads."""
    return node.only_input if node.op == "reshape" and node.only_input.shape[-2:] == node.shape[-2:] else node


def before_softmax(node: Node) -> tuple[Node, Node | None]:
    """The softmax's input, and the sinks if a column of them was joined to it and dropped again."""
    node = regrouped(node)
    keys = node.shape[-1]
    has_sinks = node.op == "slice" and node.attr in ((node.rank - 1, 0, 1), (node.rank - 1, 1, 1))
    sinks_come_first = has_sinks and node.attr[1] == 1
    node = node.only_input if has_sinks else node
    found = next((bound for form in softmax.softmax.patterns for bound in matches(form, node)), None)
    if found is None:
        raise NoMatch
    scores = found[softmax.x]
    if any(fold.attr != fold.rank - 1 for pattern, fold in found.items() if pattern.op in FOLD_OPS):
        split_scores(scores)
        raise NearMiss("its softmax does not run over the keys")
    for bound in matches(_logits - row_max(_logits), scores):
        if bound[row_max(_logits)].attr == scores.rank - 1:
            scores = bound[_logits]
    if not has_sinks:
        return scores, None
    match scores:
        case Node("concat", (first, second), axis) if axis == scores.rank - 1:
            real, sinks = (second, first) if sinks_come_first else (first, second)
            if real.shape[-1] == keys and sinks.shape[-1] == 1:
                return real, sinks.only_input if sinks.op == "expand" else sinks
    raise NoMatch


def split_scores(node: Node) -> Scores:
    """Walks from the softmax's input back to q·kᵀ."""
    parts = Scores(node, 1.0, None, [])
    while (node := regrouped(node)).op != "matmul":
        scale, is_capped = parts.scale, parts.softcap is not None
        match node:
            case Node("mul", (inner, Node("scalar", (), factor))) if math.isfinite(factor):
                parts.scale *= factor
            case Node("tanh", (inner,)) if not is_capped and scale > 0:
                parts.softcap = scale
            case Node("add", (first, second)) if not is_capped and (sides := _scores_first(first, second)):
                inner, addend = sides
                parts.addends.append(Addend(addend, scale, node.shape[:-2]))
            case Node("where", (shown, inner, Node(fixed=True) as filler)) if not is_capped:
                parts.addends.append(Addend(ops.where(shown, 0, _hiding(filler * scale)), 1, node.shape[:-2]))
            case Node("where", (hidden, Node(fixed=True) as filler, inner)) if not is_capped:
                parts.addends.append(Addend(ops.where(hidden, _hiding(filler * scale), 0), 1, node.shape[:-2]))
            case Node("mul", (inner, Node(fixed=True) as kept) | (Node(fixed=True) as kept, inner)) if (
                not is_capped and len(token_axes(kept.shape)) == 2
            ):
                # A factor other than 1 may only meet keys that are hidden later on.
                spoilt = ops.where(
                    apply("eq", kept, 1), 0, ops.where(apply("le", parts.fixed_sum, HIDING), 0, math.nan)
                )
                parts.addends.append(Addend(spoilt, 1, node.shape[:-2]))
            case Node("max", (inner, Node("scalar", (), floor))) if floor * scale <= SURELY_HIDING and scale > 0:
                pass
            case _ if _holds_product(node):
                raise NearMiss(f"its scores pass through `{node.op}` in a way that is no scale, soft cap or fixed mask")
            case _:
                raise NoMatch
        node = inner
    parts.product = node
    return parts


def _scores_first(first: Node, second: Node) -> tuple[Node, Node] | None:
    """A sum's operands, if just one of them can be the scores."""
    candidates = [x for x in (first, second) if not x.fixed]
    match candidates if len(candidates) < 2 else list(filter(_is_scores, candidates)):
        case [scores]:
            return scores, second if scores is first else first
    return None


def _is_scores(node: Node) -> bool:
    node = regrouped(node)
    if node.fixed or node.rank < 2 or 1 in node.shape[-2:]:
        return False
    return node.op == "matmul" or (node.op in MAP_OPS and any(map(_is_scores, node.inputs)))


def _hiding(filler: Node) -> Node:
    """A filler replaces a score, so even a zero changes it. NaN makes the mask's reader say so."""
    return ops.where(apply("le", filler, HIDING), filler, math.nan)


def _holds_product(node: Node, depth: int = 6) -> bool:
    if node.op == "matmul":
        _, right = node.inputs
        return right.rank > 2 or bool(token_axes(right.shape))
    return depth > 0 and any(_holds_product(x, depth - 1) for x in node.inputs)
