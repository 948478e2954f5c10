"""Reads an attention mask's meaning off its values."""

from bisect import bisect_left

import numpy as np

from tensorlift.frontend.evaluate import evaluate
from tensorlift.frontend.graph import Node
from tensorlift.frontend.rule import NearMiss
from tensorlift.reference.mixers import visible
from tensorlift.specs import Mask, Size, Tokens

# float16's lowest number. A score this far down has no weight, unless the other scores are as wild.
HIDING = -65504.0


def classify(bias: Node, queries: Size, keys: Size, context: int) -> Mask:
    """The mask that an additive, fixed `bias` stands for."""
    if isinstance(queries, int) and isinstance(keys, int):
        return _classify_whole(bias, queries, keys)
    if not queries == keys == Tokens():
        raise NearMiss("its queries and keys are not the same tokens")

    def seen(*positions: int) -> np.ndarray:
        return _seen(evaluate(bias, {}, np.array(positions), context), len(positions), len(positions))

    # A whole mask is too large to compute, so find where the first key drops out of sight, and check around there.
    reach = bisect_left(range(context), True, key=lambda position: not seen(0, position)[1, 0])
    landmarks = [0, reach, 2 * reach, 3 * reach, context - reach, context, *(2**n for n in range(6, 32))]
    near = np.add.outer(landmarks, np.arange(-8, 8)).ravel()
    scattered = np.random.default_rng(0).integers(context, size=200)
    positions = np.unique(np.concatenate([np.arange(64), near, scattered, scattered - reach, scattered - reach + 1]))
    positions = positions[(positions >= 0) & (positions < context)]
    return _fitting(seen(*positions), positions, positions, reach)


def _classify_whole(bias: Node, queries: int, keys: int) -> Mask:
    seen = _seen(evaluate(bias, {}), queries, keys)
    return _fitting(seen, np.arange(queries), np.arange(keys), int(seen[:, :1].sum()))


def _seen(bias: np.ndarray, queries: int, keys: int) -> np.ndarray:
    if not ((bias == 0) | (bias <= HIDING)).all():
        raise NearMiss(f"it adds a bias to the scores, and a mask may hold only 0 and values of {HIDING:g} or less")
    heads = np.broadcast_to(bias == 0, (*bias.shape[:-2], queries, keys)).reshape(-1, queries, keys)
    if (heads != heads[0]).any():
        raise NearMiss("its mask differs between heads")
    return heads[0]


def _fitting(seen: np.ndarray, queries: np.ndarray, keys: np.ndarray, reach: int) -> Mask:
    if seen.any(axis=1).all():
        for mask in (Mask(), Mask(True), Mask(True, window=reach), Mask(True, chunk=max(reach, 1))):
            if np.array_equal(seen, visible(mask, queries, keys)):
                return mask
    raise NearMiss("its mask is none of causal, windowed and chunked")
