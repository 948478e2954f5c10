"""How many tokens a traced model is exact for, going by its tables."""

import math
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from copy import copy
from typing import NamedTuple

from tensorlift.frontend.constants import Constant, agree, checked_lengths, position_blocks
from tensorlift.frontend.evaluate import evaluate_in_blocks
from tensorlift.frontend.graph import Node, lookups
from tensorlift.frontend.recipes import computed_whole
from tensorlift.frontend.trace import name_of
from tensorlift.specs import Refusal, RefusedError, Shape, shape_at, token_axes

# Short enough for any model's context, and unlike the sizes that models have.
TRACED_TOKENS = 7
# A mask that only PyTorch can compute is checked whole, which is practical up to here.
WHOLE_MASK_TOKENS = 8192
# Beyond that length, no value that is computed for all tokens at once may be larger than such a mask.
WHOLE_VALUES = WHOLE_MASK_TOKENS**2


class Limit(NamedTuple):
    """A number of tokens, and why it is not as many as were wanted."""

    tokens: int
    cause: Refusal | None = None

    def at_most(self, tokens: int, cause: Refusal | None) -> "Limit":
        return Limit(tokens, cause) if tokens < self.tokens else self


def exact_length(nodes: list[Node], limit: Limit, long_rope: bool = False) -> tuple[Limit, list[Refusal]]:
    """Also refuses the tables that depend on the total length however short it is.

    With `long_rope`, a table that changes once, at some length, is taken as it is beyond that length.
    """
    limit = _defined(nodes, _affordable(nodes, limit))
    if length := _first_change(nodes, limit.tokens):
        reason = "with more tokens, this table changes for the earlier positions too."
        if all(_is_settled(node.attr, length, limit.tokens) for node in _changing(nodes, limit.tokens)):
            if long_rope:
                return limit, []
            reason += " To use the later table from the first token on, pass long_rope=True or --long-rope."
        limit = Limit(length - 1, Refusal(reason, next(_changing(nodes, length)).location))
    is_encoder = any(node.graph.is_encoder for node in nodes)
    outcome = "which only a pooled value may" if is_encoder else "so it cannot run one token at a time"
    reason = f"this depends on the total number of tokens, {outcome}."
    return limit, [Refusal(reason, node.location) for node in _changing(nodes, limit.tokens)]


def _varying(nodes: list[Node]) -> list[Node]:
    return [node for node in nodes if node.op == "constant" and node.attr.varies]


def _changing(nodes: list[Node], length: int) -> Iterator[Node]:
    for node in _varying(nodes):
        differs_alone = node.graph.is_encoder and not node.attr.holds_for_one_token(length)
        if differs_alone or not node.attr.ignores_length(length):
            yield node


def _affordable(nodes: list[Node], limit: Limit) -> Limit:
    """Keeps what cannot be computed in blocks within a bounded memory."""
    for node in [*_varying(nodes), *(ids for _, _, ids in lookups(nodes) if ids.fixed)]:
        if len(token_axes(node.shape)) > 1:
            reason = "this mask uses ops that only PyTorch can evaluate, so it has to be checked whole."
            limit = limit.at_most(WHOLE_MASK_TOKENS, Refusal(reason, node.location))
    for node in _varying(nodes):
        for recipe in computed_whole(node.attr.recipe):
            reason = f"this table needs `{name_of(recipe.op)}` or what reads it computed for all positions at once."
            limit = limit.at_most(_whole_length(recipe.shape, limit.tokens), Refusal(reason, node.location))
    return limit


def _whole_length(shape: Shape, context: int) -> int:
    too_long = bisect_left(range(context + 1), True, key=lambda x: math.prod(shape_at(shape, x)) > WHOLE_VALUES)
    return max(too_long - 1, WHOLE_MASK_TOKENS)


def _defined(nodes: list[Node], limit: Limit) -> Limit:
    """The greatest length for which no table is read past its end."""

    def fault(length: int) -> Refusal | None:
        for node in _varying(nodes):
            try:
                deque(node.attr.in_blocks(length), maxlen=0)
            except (IndexError, RuntimeError) as error:
                return Refusal(f"a table fails in PyTorch: {str(error).splitlines()[0]}", node.location)
        for node, table, ids in lookups(nodes):
            size = table.shape[0]
            blocks = evaluate_in_blocks(ids, length) if ids.fixed else ()
            if isinstance(size, int) and any(((read < 0) | (read >= size)).any() for read in blocks):
                return Refusal(f"a table is read outside its {size:,} rows.", node.location)
        return None

    if not fault(limit.tokens):
        return limit
    length = bisect_left(range(1, limit.tokens), True, key=lambda length: bool(fault(length)))
    if (cause := fault(length + 1)) and not length:
        raise RefusedError([cause])
    return Limit(length, cause)


def _first_change(nodes: list[Node], context: int) -> int | None:
    """The length at which a table changes for the earlier positions too, as a RoPE that rescales does."""

    def changes(length: int) -> bool:
        return any(_changing(nodes, length))

    if context <= TRACED_TOKENS or not changes(context) or changes(TRACED_TOKENS):
        return None
    return bisect_left(range(context), True, lo=TRACED_TOKENS, key=changes)


def _is_settled(table: Constant, first: int, context: int) -> bool:
    """Whether every pass of at least `first` tokens has the start of the longest pass's table."""
    shorter = copy(table)  # A constant keeps what it computed for one length.
    return len(token_axes(table.shape)) < 2 and all(
        agree(shorter.at_positions(positions, length), table.at_positions(positions, context))
        for length in checked_lengths(first, context - 1)
        for positions in position_blocks(table.shape, length)
    )
