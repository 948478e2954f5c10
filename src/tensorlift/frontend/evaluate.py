"""Runs a part of the canonical graph in float64."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tensorlift import reference
from tensorlift.frontend.constants import position_blocks
from tensorlift.frontend.graph import FOLD_OPS, LAYOUT_OPS, MAP_OPS, Node, ancestors
from tensorlift.frontend.rule import generic_spec, symbol_of
from tensorlift.reference.experts import gather
from tensorlift.reference.mixers import score_bias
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
    match node.op, inputs, node.attr:
        case op, _, _ if op in MAP_OPS:
            return apply_map(op, *inputs)
        case op, [x], axis if op in FOLD_OPS:
            return apply_fold(op, x, axis)
        case op, _, _ if op in LAYOUT_OPS:
            operands = dict(zip(map(symbol_of, node.inputs), inputs, strict=True))
            return reference.apply(generic_spec(node), operands.__getitem__, shape)
        case "scalar", [], value:
            return np.array(value)
        case "matmul", [left, right], _:
            return left @ right
        case "conv", [x, weight], padding:
            windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), (padding, weight.shape[1])]), weight.shape[1], -1)
            return np.einsum("bctk,ck->bct", windows[:, :, : shape[2]], weight)
        case "score_bias", _, (mask, names, _, buckets):
            biases = dict(zip(names, inputs, strict=True))
            return np.broadcast_to(score_bias(mask, shape[-2], shape[-1], buckets=buckets, **biases), shape)
        case "gather", [x, indices], _:
            return gather(x, indices)
        case "embedding", [table, ids], _:
            return table[ids.astype(np.int64)]
    raise ValueError(f"{node} has no value")
