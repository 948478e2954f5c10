"""How far sparse attention is plain attention: as long as its indexer's top k has room for every candidate."""

from bisect import bisect_left
from typing import cast

import torch

from tensorlift.frontend.constants import checked_lengths
from tensorlift.frontend.graph import Node
from tensorlift.frontend.lengths import WHOLE_MASK_TOKENS, Limit
from tensorlift.frontend.rankings import equal_scores
from tensorlift.frontend.recipes import Count, Recipe, computed_from, in_order
from tensorlift.frontend.rules.masks import SURELY_HIDING
from tensorlift.frontend.trace import name_of
from tensorlift.specs import Refusal, RefusedError


def dense_length(nodes: list[Node], first: int, limit: Limit) -> Limit:
    """For a graph that holds from `first` tokens on."""
    for node in nodes:
        if node.op == "constant" and (scores := _scores_behind(node.attr.recipe)):
            reason = "this mask is chosen by a top k, so it has to be checked whole."
            limit = limit.at_most(WHOLE_MASK_TOKENS, Refusal(reason, node.location))
            for top_k in in_order([node.attr.recipe]):
                if name_of(top_k.op) == "topk" and _scores_behind(top_k):
                    reason = "with more tokens, this sparse attention leaves keys out, and only plain attention runs."
                    limit = limit.at_most(
                        _longest_with_room(top_k, first, limit.tokens), Refusal(reason, node.location)
                    )
            lengths = checked_lengths(first, limit.tokens)
            if limit.tokens < first or any(_follows_order(node.attr.recipe, scores, length) for length in lengths):
                reason = (
                    "this depends on which keys score highest, and not only on which are in a top k that holds all."
                )
                raise RefusedError([Refusal(reason, node.location, "AttentionSpec")])
    return limit


def _scores_behind(recipe: Recipe) -> list[Recipe]:
    return [x for x in in_order([recipe]) if x.op is equal_scores]


def _longest_with_room(top_k: Recipe, first: int, last: int) -> int:
    ranked, k = cast(tuple[Recipe, int | Count], top_k.args[:2])

    def overflows(tokens: int) -> bool:
        candidates = (computed_from(ranked, tokens, {}) > SURELY_HIDING).sum(-1)
        return int(candidates.max()) > (k.at(tokens) if isinstance(k, Count) else k)

    # A mask of the whole context would be too large to try first.
    beyond = first
    while beyond < last and not overflows(beyond):
        beyond *= 2
    return bisect_left(range(min(beyond, last) + 1), True, lo=max(first, beyond // 2), key=overflows) - 1


def _follows_order(root: Recipe, scores: list[Recipe], tokens: int) -> bool:
    """The top k holds the same keys for any scores, but the code might read which comes first."""
    random = torch.Generator().manual_seed(0)
    blanks = {x: computed_from(x, tokens, {}) for x in scores}
    given = {x: 100 * torch.randn(blank.shape, generator=random, dtype=blank.dtype) for x, blank in blanks.items()}
    return not torch.equal(
        computed_from(root, tokens, given), computed_from(root, tokens, {x: -values for x, values in given.items()})
    )
