"""Reads a fixed value for each pair of tokens as a function of their distance."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np

from tensorlift.frontend.constants import checked_lengths
from tensorlift.frontend.evaluate import evaluate, evaluate_in_blocks
from tensorlift.frontend.graph import Node, ancestors
from tensorlift.frontend.lengths import Limit, exact_length
from tensorlift.frontend.rule import NearMiss
from tensorlift.frontend.rules.masks import sampled_blocks
from tensorlift.reference.mixers import visible
from tensorlift.specs import Mask, Refusal, RefusedError, token_axes

# A few roundings in float32.
_ROUNDING = 2.0**-21


class Profile(NamedTuple):
    """[heads, distances], with the last value standing for all further ones. `slopes` is given if it is a line.

    Under a mask that is not causal the distances run from −n to n, and the line is the same to both sides.
    """

    values: np.ndarray
    slopes: np.ndarray | None
    # The range of what was subtracted from whole rows.
    shifts: tuple[float, float] = (0, 0)


def is_pair(node: Node) -> bool:
    return len(token_axes(node.shape)) > 1


def defined_length(nodes: list[Node], limit: Limit) -> Limit:
    """As `exact_length`, but what goes by the distance is only tried for the nearest and the furthest pairs."""
    lookups = {x: x.inputs[1] for x in nodes if x.op in ("embedding", "gather")}
    lookups = {x: ids for x, ids in lookups.items() if ids.fixed and is_pair(ids)}
    masks = [x for x in nodes if x.op == "constant" and is_pair(x)]
    limit, _ = exact_length([x for x in nodes if x not in lookups and x not in masks], limit, long_rope=True)
    pairwise = [x for x in masks if x.attr.is_pairwise(limit.tokens)]
    limit, _ = exact_length([x for x in masks if x not in pairwise], limit)

    def fault(length: int) -> Refusal | None:
        for node in [*pairwise, *lookups]:
            try:
                read = evaluate(lookups.get(node, node), {}, np.array([0, length - 1]), length)
            except (IndexError, RuntimeError):
                return Refusal("a table of distances is read outside its rows.", node.location)
            size = node.inputs[0].shape[0 if node.op == "embedding" else -1] if node in lookups else None
            if isinstance(size, int) and not -size <= read.min() <= read.max() < size:
                return Refusal(f"a table of distances is read outside its {size:,} rows.", node.location)
        return None

    if not fault(limit.tokens):
        return limit
    length = bisect_left(range(1, limit.tokens), True, key=lambda length: bool(fault(length)))
    if (cause := fault(length + 1)) and not length:
        raise RefusedError([cause])
    return Limit(length, cause)


def check_steady(node: Node, context: int) -> None:
    if not all(x.attr.ignores_length(context) for x in ancestors([node]) if x.op == "constant" and x.attr.varies):
        raise NearMiss("its bias depends on the total number of tokens")


def profile(node: Node, mask: Mask, context: int, shifts_rows: bool = False) -> Profile:
    """Of [..., queries, keys], where the mask shows it. With `shifts_rows`, less each row's value at distance 0."""
    known, key = node.graph.facts, (profile, node, mask, context, shifts_rows)
    if key not in known:
        check_steady(node, context)
        with np.errstate(invalid="ignore"):
            known[key] = _profile(node, mask, context, shifts_rows)
    return known[key]


def _profile(node: Node, mask: Mask, context: int, shifts_rows: bool) -> Profile:
    reach = min(mask.window or mask.chunk or context, context)
    ahead = 0 if mask.causal else min(mask.ahead or mask.chunk or context, context) - 1
    table = slack = np.empty(0)
    is_known, shifts = np.zeros(ahead + reach, bool), [0.0]
    for positions in sampled_blocks(node, reach, context):
        block = evaluate(node, {}, positions, context).reshape(-1, len(positions), len(positions))
        i, j = np.nonzero(visible(mask, positions, positions))
        shift = block[:, i, i] if shifts_rows else np.zeros(1)
        columns, values = ahead + positions[i] - positions[j], block[:, i, j] - shift
        errors = _rounding(block[:, i, j]) + _rounding(shift)
        if not table.size:
            table, slack = np.zeros((2, len(block), ahead + reach))
        met, first = np.unique(columns, return_index=True)
        new, first = met[~is_known[met]], first[~is_known[met]]
        table[:, new], slack[:, new], is_known[new] = values[:, first], errors[:, first], True
        expected = table[:, columns]
        if not ((values == expected) | (abs(values - expected) <= errors + slack[:, columns])).all():
            raise NearMiss("its bias goes neither by the distance from query to key nor by the key alone")
        shifts += [shift.min(), shift.max()]
    assert is_known.all()
    # Each side from distance 0 outwards, the longer one first.
    sides = sorted([np.arange(ahead, ahead + reach), np.arange(ahead, -1, -1)], key=len, reverse=True)
    slopes, furthest = None, 0
    for side in sides:
        changes = np.flatnonzero((table[:, side[1:]] != table[:, side[:-1]]).any(axis=0))
        furthest = max(furthest, changes.max(initial=-1) + 1)
        if side is sides[0] or slopes is not None:
            slopes = _slopes(-table[:, side], (slack + _rounding(table))[:, side], slopes)
    distances = np.arange(0 if mask.causal else -furthest, furthest + 1)
    return Profile(table.take(ahead + distances, axis=1, mode="clip"), slopes, (min(shifts), max(shifts)))


def key_profile(node: Node, context: int) -> Profile | None:
    """Of [heads, 1, keys], if it is the same line in a pass of any length, apart from where that starts."""
    known, key = node.graph.facts, (key_profile, node, context)
    if key not in known:
        with np.errstate(invalid="ignore"):
            known[key] = _key_profile(node, context)
    return known[key]


def _key_profile(node: Node, context: int) -> Profile | None:
    slopes, shifts = None, [0.0]
    for length in reversed(checked_lengths(2, context)):
        values = np.concatenate(list(evaluate_in_blocks(node, length)), axis=-1)[:, 0]
        slopes = _slopes(values - values[:, :1], _rounding(values) + _rounding(values[:, :1]), slopes)
        if slopes is None:
            return None
        shifts += [values.min(), values.max()]
    return Profile(np.empty(0), slopes, (min(shifts), max(shifts)))


def _slopes(rises: np.ndarray, slack: np.ndarray, slopes: np.ndarray | None = None) -> np.ndarray | None:
    """If each row is a line through zero, and has the given slope if there is one."""
    steps = np.arange(rises.shape[1])
    slopes = rises[:, -1] / max(steps[-1], 1) if slopes is None else slopes
    return slopes if (abs(rises - slopes[:, None] * steps) <= slack + _rounding(rises)).all() else None


def _rounding(values: np.ndarray) -> np.ndarray:
    return _ROUNDING * np.where(np.isfinite(values), abs(values), 0)
