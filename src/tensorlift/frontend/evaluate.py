"""Runs a part of the canonical graph in float64."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorlift.frontend.constants import position_blocks
from tensorlift.frontend.graph import FOLD_OPS, MAP_OPS, Node, ancestors
from tensorlift.reference.layout import strided_slice
from tensorlift.reference.pointwise import apply_fold, apply_map
from tensorlift.specs import Shape, shape_at


def evaluate(
    root: Node,
    given: Mapping[Node, np.ndarray],
    positions: np.ndarray | None = None,
    context: int = 0,
    sized: Callable[[Shape], tuple[int, ...]] | None = None,
) -> np.ndarray:
    """The root's value when each token axis holds the tokens at `positions`. `sized` overrides nodes' shapes."""
    positions = np.arange(0) if positions is None else positions
    values = dict(given)
    for node in ancestors([root], stop_at=given):
        if node.op == "constant" and node not in given:
            values[node] = node.attr.at_positions(positions, context).astype(np.float64)
        elif node not in given:
            shape = sized(node.shape) if sized else shape_at(node.shape, len(positions))
            with np.errstate(all="ignore"):
                values[node] = _compute(node, [values[x] for x in node.inputs], shape)
    return values[root]


def evaluate_in_blocks(root: Node, tokens: int) -> Iterator[np.ndarray]:
    """All the values of a fixed node, a block of positions at a time."""
    return (evaluate(root, {}, positions, tokens) for positions in position_blocks(root.shape, tokens))


def _compute(node: Node, inputs: list[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    if node.op in MAP_OPS:
        return apply_map(node.op, *inputs)
    if node.op in FOLD_OPS:
        return apply_fold(node.op, inputs[0], node.attr)
    match node.op, node.attr:
        case "scalar", value:
            return np.array(value)
        case "matmul", _:
            return inputs[0] @ inputs[1]
        case "conv", padding:
            x, weight = inputs
            windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (padding, weight.shape[1])]), weight.shape[1], -1)
            return np.einsum("bctk,ck->bct", windows[:, :, : shape[2]], weight)
        case "embedding", _:
            return inputs[0][inputs[1].astype(np.int64)]
        case "reshape", _:
            return inputs[0].reshape(shape)
        case "expand", _:
            return np.broadcast_to(inputs[0], shape)
        case "permute", axes:
            return inputs[0].transpose(axes)
        case "slice", (axis, start, step):
            return strided_slice(inputs[0], axis, start, step, shape[axis])
        case "take", (axis, indices):
            return inputs[0].take(indices, axis)
        case "concat", axis:
            return np.concatenate(inputs, axis)
    raise ValueError(f"{node} has no value")
