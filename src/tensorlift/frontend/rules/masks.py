"""Reads an attention mask's meaning off its values."""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np

from tensorlift.frontend.constants import Constant, position_blocks
from tensorlift.frontend.evaluate import evaluate
from tensorlift.frontend.graph import Node, ancestors
from tensorlift.frontend.rule import NearMiss
from tensorlift.reference.mixers import visible
from tensorlift.specs import Mask, Shape, Size, Tokens, shape_at, token_axes

# float16's lowest number. A score this far down has no weight, unless the other scores are as wild.
SURELY_HIDING = -65504.0
# The mildest filler in use is −10,000, which real scores can outweigh. Only `frontend/biases.py` takes it, and warns.
HIDING = -9000.0
MAX_TURNING_POINTS = 64


def classify(bias: Node, queries: Size, keys: Size, context: int) -> Mask:
    """The mask that an additive, fixed `bias` stands for."""
    # Layers share their mask, and reading it is the slow part of the attention rule.
    known, key = bias.graph.facts, (classify, bias, queries, keys, context)
    if key not in known:
        known[key] = _classify(bias, queries, keys, context)
    return known[key]


def _classify(bias: Node, queries: Size, keys: Size, context: int) -> Mask:
    if isinstance(queries, int) and isinstance(keys, int):
        return _classify_whole(bias, queries, keys)
    if not queries == keys == Tokens():
        raise NearMiss("its queries and keys are not the same tokens")

    def seen(*positions: int) -> np.ndarray:
        return _seen(evaluate(bias, {}, np.array(positions), context), len(positions), len(positions))

    reach = bisect_left(range(context), True, key=lambda position: not seen(0, position)[1, 0])
    masks = _one_sided(reach)
    blocks = sampled_blocks(bias, reach, context)
    if bias.graph.is_encoder:
        ahead = bisect_left(range(context), True, key=lambda position: not seen(0, position)[0, 1])
        window, reach_ahead = (x if x < context else None for x in (reach, ahead))
        masks += [Mask(window=window, ahead=reach_ahead), Mask(chunk=max(reach, 1))]
        if ahead not in (1, reach):
            blocks = chain(blocks, sampled_blocks(bias, ahead, context))
    return _fitting(((seen(*block), block, block) for block in blocks), masks)


def sampled_blocks(node: Node, reach: int, context: int) -> Iterator[np.ndarray]:
    """Sets of positions at which to check a value over pairs of tokens, since all pairs are too many.

    They meet at every distance, around the place where the first key drops out of sight, and wherever a value that the
    node reads changes its course.
    """
    landmarks = [0, 2 * reach, context - 1, *_turning_points(node, context)]
    near = np.add.outer(landmarks, np.add.outer([-reach, 0, reach], np.arange(-2, 3))).ravel()
    spacing = math.isqrt(context) + 1
    strides = (np.arange(end - 1, 0, -spacing) for end in (context, reach))
    positions = np.unique(np.concatenate([np.arange(max(spacing, 64)), *strides, near]))
    positions = positions[(positions >= 0) & (positions < context)]
    widest = max(
        (x.shape for x in ancestors([node]) if len(token_axes(x.shape)) == 2), key=_values_per_pair, default=()
    )
    return (positions[block] for block in position_blocks(widest or (Tokens(), Tokens()), len(positions)))


def _values_per_pair(shape: Shape) -> int:
    return math.prod(shape_at(shape, 1))


def _turning_points(bias: Node, context: int) -> Iterator[int]:
    """Where a constant along the tokens stops being a straight line. Of evenly spaced ones, the first stand for all."""
    for table in (x for node in ancestors([bias]) if node.op == "constant" for x in node.attr.tables):
        points = np.concatenate([_bends(table, block, context) for block in position_blocks(table.shape, context)])
        uneven = points[4:][np.diff(points[2:] - points[:-2])[1:] != 0]
        if len(uneven) > MAX_TURNING_POINTS:
            raise NearMiss("its mask is none of causal, windowed and chunked")
        yield from [*points[:8], *uneven, *points[-2:]]


def _bends(constant: Constant, block: np.ndarray, context: int) -> np.ndarray:
    """The positions that follow one of the block's and at which the constant is not straight."""
    positions = np.arange(block[0], min(block[-1] + 3, context))
    values = np.moveaxis(constant.at_positions(positions, context), token_axes(constant.shape)[0], 0)
    rows = np.nan_to_num(values.reshape(len(positions), -1).astype(float), posinf=1e30, neginf=-1e30)
    return positions[1:-1][np.diff(rows, 2, axis=0).any(axis=1)]


def _classify_whole(bias: Node, queries: int, keys: int) -> Mask:
    seen = _seen(evaluate(bias, {}), queries, keys)
    return _fitting([(seen, np.arange(queries), np.arange(keys))], _one_sided(int(seen[:, :1].sum())))


def _seen(bias: np.ndarray, queries: int, keys: int) -> np.ndarray:
    if np.isnan(bias).any():
        raise NearMiss(f"it adds a bias or puts a number in a score's place, and only {HIDING:g} or less hides a key")
    if not ((bias == 0) | (bias <= SURELY_HIDING)).all():
        raise NearMiss(
            f"it adds a bias to the scores, and a mask may hold only 0 and values of {SURELY_HIDING:g} or less"
        )
    heads = np.broadcast_to(bias == 0, (*bias.shape[:-2], queries, keys)).reshape(-1, queries, keys)
    if (heads != heads[0]).any():
        raise NearMiss("its mask differs between heads")
    return heads[0]


def _one_sided(reach: int) -> list[Mask]:
    """The masks that hide no key, or all later ones."""
    return [Mask(True), Mask(), Mask(True, window=reach), Mask(True, chunk=max(reach, 1))]


def _fitting(blocks: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], masks: list[Mask]) -> Mask:
    """Each block says which of some keys each of some queries sees, and gives the positions of both."""
    for seen, queries, keys in blocks:
        masks = [x for x in masks if seen.any(axis=1).all() and np.array_equal(seen, visible(x, queries, keys))]
        if not masks:
            raise NearMiss("its mask is none of causal, windowed and chunked")
    return masks[0]
