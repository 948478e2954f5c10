"""Layout specs on coded matrices. A row's codes share their scales, so only whole rows can move."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorlift.checkpoint.coded import Coded, concatenated
from tensorlift.specs import ConcatSpec, ExpandSpec, LayoutSpec, PermuteSpec, ReshapeSpec, SliceSpec, TakeSpec


def keeping_rows(spec: LayoutSpec, parts: Sequence[Coded], shape: tuple[int, ...]) -> Coded | None:
    """The spec's result, of this shape, or None if it would take a row apart."""
    x, last = parts[0], len(shape) - 1
    # The axis of the shape for each axis of the arrays.
    axes = [*range(last - 1), last, last - 1] if x.is_transposed else list(range(last + 1))
    if len(shape) < 2:
        return None
    match spec:
        case PermuteSpec() if (depth_at := spec.axes.index(axes[-1])) >= last - 1:
            order = [axes.index(axis) for axis in spec.axes if axis != axes[-1]]
            return replace(x.rearranged(lambda a: a.transpose(*order, last)), is_transposed=depth_at != last)
        case _ if isinstance(spec, PermuteSpec) or shape[axes[-1]] != x.depth:
            return None
        case ReshapeSpec() if not x.is_transposed or shape[-1] == x.shape[-1]:
            return x.rearranged(lambda a: a.reshape(*(shape[axis] for axis in axes[:-1]), a.shape[-1]))
        case ExpandSpec():
            return x.rearranged(lambda a: np.broadcast_to(a, (*(shape[axis] for axis in axes[:-1]), a.shape[-1])))
        case SliceSpec() | TakeSpec() | ConcatSpec() if spec.axis == axes[-1]:
            return x if shape == x.shape and not isinstance(spec, TakeSpec) else None
        case SliceSpec(_, _, axis, start, step):
            return taken(x, range(start, start + step * shape[axis], step), axes.index(axis))
        case TakeSpec():
            return taken(x, spec.indices, axes.index(spec.axis))
        case ConcatSpec() if all(map(x.stacks_with, parts)):
            return concatenated(parts, axes.index(spec.axis))
    return None


def taken(matrix: Coded, indices: Sequence[int], axis: int) -> Coded:
    """Along an axis of the arrays. Evenly spaced rows, such as a cube's gate or up, take no memory of their own."""
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    if indices[0] >= 0 and step > 0 and (np.diff(indices) == step).all():
        chosen = (slice(None),) * (axis % matrix.codes.ndim) + (slice(indices[0], indices[-1] + 1, step),)
        return matrix.rearranged(lambda a: a[chosen])
    return matrix.rearranged(lambda a: a.take(indices, axis))
