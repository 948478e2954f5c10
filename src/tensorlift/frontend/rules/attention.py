"""Attention: a softmax between two matrix products, and whatever scales, caps and masks the scores."""

import math
from dataclasses import dataclass

from tensorlift.frontend import ops
from tensorlift.frontend.graph import FOLD_OPS, Node, apply, broadcast
from tensorlift.frontend.matcher import matches, row_max, variables
from tensorlift.frontend.rule import Match, NearMiss, NoMatch, rule
from tensorlift.frontend.rules import masks, softmax
from tensorlift.specs import AttentionSpec, Shape, token_axes

weights, values, logits = variables("weights values logits")


@dataclass
class Scores:
    """scores = softcap·tanh(scale·product/softcap) + bias."""

    product: Node
    scale: float
    softcap: float | None
    bias: Node


@rule("AttentionSpec", "attention", weights @ values)
def attention(match: Match) -> AttentionSpec:
    scores, sinks = _before_softmax(match[weights])
    parts = _split_scores(scores)
    q, keys = parts.product.inputs
    batch, out_batch = parts.product.shape[:-2], match.node.shape[:-2]
    if token_axes(batch + out_batch) or not _heads(batch) == _heads(out_batch) == _heads(scores.shape[:-2]):
        raise NearMiss("its scores are broadcast over further axes")

    (q, q_scale), (keys, k_scale) = _unscaled(q), _unscaled(keys)
    k = ops.transpose(keys)
    (shared_k, k_group), (shared_v, v_group) = _shared(k, batch), _shared(match[values], out_batch)
    if k_group != v_group:
        shared_k, shared_v, k_group = _per_head(k, batch), _per_head(match[values], out_batch), 1
    return AttentionSpec(
        q=match.operand(_per_head(q, batch), q),
        k=match.operand(shared_k, keys),
        v=match.operand(shared_v, match[values]),
        y=match.output(),
        scale=parts.scale * q_scale * k_scale,
        group=k_group,
        mask=masks.classify(parts.bias, parts.product.shape[-2], parts.product.shape[-1], match.context),
        softcap=parts.softcap,
        sinks=None if sinks is None else match.operand(_one_per_head(sinks, scores.shape[:-2]), sinks),
    )


def _heads(batch: Shape) -> int:
    return math.prod(size for size in batch if isinstance(size, int))


def _regrouped(node: Node) -> Node:
    """Looks through a reshape that only regroups the heads."""
    return node.only_input if node.op == "reshape" and node.only_input.shape[-2:] == node.shape[-2:] else node


def _before_softmax(node: Node) -> tuple[Node, Node | None]:
    """The softmax's input, and the sinks if a column of them was joined to it and dropped again."""
    node = _regrouped(node)
    keys = node.shape[-1]
    has_sinks = node.op == "slice" and node.attr == (node.rank - 1, 0, 1)
    node = node.only_input if has_sinks else node
    found = next((bound for form in softmax.softmax.patterns for bound in matches(form, node)), None)
    if found is None:
        raise NoMatch
    scores = found[softmax.x]
    if any(fold.attr != fold.rank - 1 for pattern, fold in found.items() if pattern.op in FOLD_OPS):
        _split_scores(scores)
        raise NearMiss("its softmax does not run over the keys")
    for bound in matches(logits - row_max(logits), scores):
        if bound[row_max(logits)].attr == scores.rank - 1:
            scores = bound[logits]
    if not has_sinks:
        return scores, None
    match scores:
        case Node("concat", (real, sinks), axis) if axis == scores.rank - 1:
            if real.shape[-1] == keys and sinks.shape[-1] == 1:
                return real, sinks.only_input if sinks.op == "expand" else sinks
    raise NoMatch


def _one_per_head(sinks: Node, batch: Shape) -> Node:
    if sinks.shape[-2:-1] not in ((), (1,)):
        raise NearMiss("its sinks differ between queries")
    return ops.reshape(ops.expand(sinks, (*batch, 1, 1)), (_heads(batch),))


def _split_scores(node: Node) -> Scores:
    """Walks from the softmax's input back to q·kᵀ."""
    scale, softcap, bias = 1.0, None, node.graph.lift(0)
    while (node := _regrouped(node)).op != "matmul":
        match node:
            case Node("mul", (inner, Node("scalar", (), factor))) if math.isfinite(factor):
                scale *= factor
            case Node("tanh", (inner,)) if softcap is None and scale > 0:
                softcap = scale
            case Node("add", (inner, Node(fixed=True) as mask) | (Node(fixed=True) as mask, inner)) if softcap is None:
                bias = bias + mask * scale
            case Node("where", (shown, inner, filler)) if shown.fixed and filler.fixed and softcap is None:
                bias = bias + ops.where(shown, 0, _hiding(filler * scale))
            case Node("where", (hidden, filler, inner)) if hidden.fixed and filler.fixed and softcap is None:
                bias = bias + ops.where(hidden, _hiding(filler * scale), 0)
            case Node("max", (inner, Node("scalar", (), floor))) if floor * scale <= masks.HIDING and scale > 0:
                pass
            case _ if _holds_product(node):
                raise NearMiss(f"its scores pass through `{node.op}` in a way that is no scale, soft cap or fixed mask")
            case _:
                raise NoMatch
        node = inner
    return Scores(node, scale, softcap, bias)


def _hiding(filler: Node) -> Node:
    """A filler replaces a score, so even a zero changes it. NaN makes the mask's reader say so."""
    return ops.where(apply("le", filler, masks.HIDING), filler, math.nan)


def _holds_product(node: Node, depth: int = 6) -> bool:
    if node.op == "matmul":
        _, right = node.inputs
        return right.rank > 2 or bool(token_axes(right.shape))
    return depth > 0 and any(_holds_product(x, depth - 1) for x in node.inputs)


def _unscaled(node: Node) -> tuple[Node, float]:
    match node:
        case Node("mul", (inner, Node("scalar", (), factor))) if math.isfinite(factor):
            return inner, factor
    return node, 1.0


def _per_head(x: Node, batch: Shape) -> Node:
    return ops.expand(x, (*batch, *x.shape[-2:]))


def _shared(x: Node, batch: Shape) -> tuple[Node, int]:
    """Keys or values before they were repeated for a group of query heads, and the size of that group."""
    full = _regrouped(_per_head(x, batch))
    if full.op != "expand":
        return _per_head(x, batch), 1
    source = full.only_input
    own = broadcast(source.shape, (1,) * full.rank)
    kept = next((axis for axis in range(full.rank - 2, 0, -1) if own[axis - 1] != 1), 0)
    if own[:kept] != full.shape[:kept] or own[-2:] != full.shape[-2:]:
        return _per_head(x, batch), 1
    return source, _heads(full.shape[kept:-2])


RULES = (attention,)
