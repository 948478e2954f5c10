"""The meaning of the layout specs. They keep the element type, so they also serve for packed bits and indices."""

from collections.abc import Callable

import numpy as np

from tensorlift.specs import ConcatSpec, ExpandSpec, LayoutSpec, PermuteSpec, ReshapeSpec, SliceSpec, Symbol, TakeSpec


def rearrange(spec: LayoutSpec, read: Callable[[Symbol], np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    match spec:
        case ReshapeSpec():
            return read(spec.x).reshape(shape)
        case ExpandSpec():
            return np.broadcast_to(read(spec.x), shape)
        case PermuteSpec():
            return read(spec.x).transpose(spec.axes)
        case SliceSpec(x, _, axis, start, step):
            return read(x)[(slice(None),) * axis + (slice(start, start + step * shape[axis], step),)]
        case TakeSpec():
            return read(spec.x).take(spec.indices, spec.axis)
        case ConcatSpec():
            return np.concatenate([read(part) for part in spec.parts], spec.axis)
    raise TypeError(f"{spec.title} has no reference")
