"""Follows a value that broadcasts against a tensor through a reshape of that tensor."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from operator import mul

from tensorlift.frontend import ops
from tensorlift.frontend.graph import Node
from tensorlift.specs import Shape, Size, shape_at

# A prime, so that no product of fixed sizes passes for one that holds the token count.
_MANY_TOKENS = 1_000_003


def ranked(node: Node, rank: int) -> Node:
    """With the leading axes that broadcasting would give it."""
    return ops.reshape(node, (1,) * (rank - node.rank) + node.shape)


def regrouped(shape: Sequence[Size], old: Shape, new: Shape) -> tuple[list[Size], list[Size]]:
    """For a value that broadcasts against `old`: the shape to expand it to, and then to reshape it to, to fit `new`."""
    old_ends, new_ends = (list(accumulate(shape_at(x, _MANY_TOKENS), mul)) for x in (old, new))
    cuts = sorted(set(old_ends) & set(new_ends))
    varying = {bisect_left(cuts, end) for end, size in zip(old_ends, shape, strict=True) if size != 1}

    def fitted(sizes: Shape, ends: list[int]) -> list[Size]:
        return [size if bisect_left(cuts, end) in varying else 1 for size, end in zip(sizes, ends, strict=True)]

    return fitted(old, old_ends), fitted(new, new_ends)


def regrouped_axis(axis: int, old: Shape, new: Shape) -> int | None:
    """Where a reshape puts an axis, unless it merges or splits it."""
    alone = [size if place == axis else 1 for place, size in enumerate(old)]
    expanded, reshaped = regrouped(alone, old, new)
    return reshaped.index(old[axis]) if expanded == alone and old[axis] in reshaped else None
