"""Attention: a softmax between two matrix products, and whatever scales, caps, biases and masks the scores."""

import math

from msgspec import UNSET

from tensorlift.frontend import ops
from tensorlift.frontend.graph import BiasForm, Node, broadcast
from tensorlift.frontend.matcher import matches, row_max, variables
from tensorlift.frontend.rule import Match, NearMiss, NoMatch, rule
from tensorlift.frontend.rules import masks, softmax
from tensorlift.frontend.scores import Scores, before_softmax, head_count, regrouped, split_scores
from tensorlift.specs import AttentionSpec, Shape, token_axes

weights, values, gate, log_total, sink = variables("weights values gate log_total sink")


@rule("AttentionSpec", "attention", weights @ values)
def attention(match: Match) -> AttentionSpec:
    if token_axes(match.node.shape[:-2]):
        raise NoMatch  # It stays within each token, as attention over a token's earlier layers does.
    return _attention(match, *before_softmax(match[weights]))


@rule("AttentionSpec", "attention", (weights @ values) * gate)
def gated_by_sinks(match: Match) -> AttentionSpec:
    """The keys' share of a softmax that has a sink is σ(log Σ exp(scores) − sink)."""
    share = match[gate].only_input if match[gate].op == "reshape" else match[gate]
    for bound in matches(ops.sigmoid(log_total - sink), share):
        total = bound[log_total].only_input if bound[log_total].op == "reshape" else bound[log_total]
        for form in ops.unless_infinite(row_max(softmax.x), softmax.log_sum_exp), softmax.log_sum_exp:
            for summed in matches(form, total):
                if before_softmax(match[weights]) == (summed[softmax.x], None):
                    sinks = bound[sink]
                    column = sinks if share is match[gate] else ops.unsqueeze(sinks, -1)
                    return _attention(match, summed[softmax.x], column, sinks)
    raise NoMatch


def _attention(match: Match, scores: Node, sinks: Node | None, sinks_source: Node | None = None) -> AttentionSpec:
    parts = split_scores(scores)
    q, keys = parts.product.inputs
    batch, out_batch = parts.product.shape[:-2], match.node.shape[:-2]
    if token_axes(batch + out_batch) or not head_count(batch) == head_count(out_batch) == head_count(scores.shape[:-2]):
        raise NearMiss("its scores are broadcast over further axes")

    (q, q_scale), (keys, k_scale) = _unscaled(q), _unscaled(keys)
    k = ops.transpose(keys)
    (shared_k, k_group), (shared_v, v_group) = _shared(k, batch), _shared(match[values], out_batch)
    if k_group != v_group:
        shared_k, shared_v, k_group = _per_head(k, batch), _per_head(match[values], out_batch), 1
    form, biases = _mask_and_biases(parts, match.context)
    return AttentionSpec(
        q=match.operand(_per_head(q, batch), q),
        k=match.operand(shared_k, keys),
        v=match.operand(shared_v, match[values]),
        y=match.output(),
        scale=parts.scale * q_scale * k_scale,
        group=k_group,
        mask=form.mask,
        softcap=parts.softcap,
        sinks=match.operand(_one_per_head(sinks, scores.shape[:-2]), sinks_source or sinks) if sinks else None,
        padding=form.padding or UNSET,
        buckets=form.buckets or UNSET,
        **{name: match.operand(x) for name, x in zip(form.names, biases, strict=True)},
    )


def _mask_and_biases(parts: Scores, context: int) -> tuple[BiasForm, tuple[Node, ...]]:
    """`frontend/biases.py` has made one node of whatever was more than a mask."""
    match [regrouped(addend.node) for addend in parts.addends]:
        case [Node("score_bias", operands, form)]:
            return form, operands
        case addends if not all(x.fixed for x in addends):
            raise NearMiss("what it adds to its scores is no scale, soft cap or fixed mask")
    queries, keys = parts.product.shape[-2:]
    return BiasForm(masks.classify(parts.fixed_sum, queries, keys, context), (), (), ()), ()


def _one_per_head(sinks: Node, batch: Shape) -> Node:
    """Or one for each of its queries."""
    queries = [size for size in sinks.shape[-2:-1] if size != 1]
    return ops.reshape(ops.expand(sinks, (*batch, *(queries or [1]), 1)), (head_count(batch), *queries))


def _unscaled(node: Node) -> tuple[Node, float]:
    match node:
        case Node("mul", (inner, Node("scalar", (), factor))) if math.isfinite(factor):
            return inner, factor
    return node, 1.0


def _per_head(x: Node, batch: Shape) -> Node:
    return ops.expand(x, (*batch, *x.shape[-2:]))


def _shared(x: Node, batch: Shape) -> tuple[Node, int]:
    """Keys or values before they were repeated for a group of query heads, and the size of that group."""
    full = regrouped(_per_head(x, batch))
    if full.op != "expand":
        return _per_head(x, batch), 1
    source = full.only_input
    own = broadcast(source.shape, (1,) * full.rank)
    kept = next((axis for axis in range(full.rank - 2, 0, -1) if own[axis - 1] != 1), 0)
    if own[:kept] != full.shape[:kept] or own[-2:] != full.shape[-2:]:
        return _per_head(x, batch), 1
    return source, head_count(full.shape[kept:-2])


RULES = (attention, gated_by_sinks)
