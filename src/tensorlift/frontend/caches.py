"""Attention over a whole cache, whose unwritten rows a mask hides, becomes attention over the tokens."""

from collections.abc import Container
from functools import partial

import numpy as np

from tensorlift.frontend import ops
from tensorlift.frontend.constants import position_blocks
from tensorlift.frontend.evaluate import evaluate
from tensorlift.frontend.graph import Node, ancestors
from tensorlift.frontend.lengths import Limit, exact_length
from tensorlift.frontend.lowering.layout import cut_to_tokens, reading_caches
from tensorlift.frontend.lowering.reductions import softmax
from tensorlift.frontend.rewriting import rewritten
from tensorlift.frontend.rule import NearMiss, NoMatch
from tensorlift.frontend.rules.masks import HIDING
from tensorlift.frontend.scores import before_softmax, split_scores
from tensorlift.specs import Refusal, RefusedError, Tokens


def without_caches(outputs: list[Node], buffers: Container[str], context: int) -> list[Node]:
    """Of the traced `buffers`, only a cache is no constant, and so is left unlowered, as an undefined tensor is."""
    if reading_caches(outputs):
        outputs = rewritten(outputs, partial(_over_tokens, context))
    for node in ancestors(outputs):
        if any(x.op == "unlowered" and (x.attr.identity in buffers or x.attr.op == "empty") for x in node.inputs):
            reason = "the code reads a part of a cache or an empty tensor that this call has not written."
            raise RefusedError([Refusal(reason, node.location)])
    return outputs


def _over_tokens(context: int, node: Node) -> Node | None:
    match node:
        case Node("matmul", (Node(shape=(*_, Tokens(1, 0), int(rows))) as weights, values)) if reading_caches([values]):
            try:
                scores, sinks = before_softmax(weights)
                mask = split_scores(scores).fixed_sum
            except (NoMatch, NearMiss):
                return None
            if sinks is None and _hides_later_rows(mask, rows, min(rows, context)):
                cut = softmax(cut_to_tokens(scores, -1), -1)
                return ops.reshape(cut, ops.resized(weights, -1, Tokens())) @ cut_to_tokens(values, -2)
    return None


def _hides_later_rows(mask: Node, rows: int, context: int) -> bool:
    known, key = mask.graph.facts, (_hides_later_rows, mask)
    if key not in known:
        (context, _), _ = exact_length(ancestors([mask]), Limit(context))
        known[key] = mask.shape[-2:] == (Tokens(), rows) and all(
            ((evaluate(mask, {}, queries, context) <= HIDING) | (np.arange(rows) <= queries[:, None])).all()
            for queries in position_blocks(mask.shape, context)
        )
    return bool(known[key])
