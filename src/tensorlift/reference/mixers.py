"""The meaning of the idioms that mix tokens."""

import numpy as np

from tensorlift.reference.rows import Reader, softmax
from tensorlift.specs import AttentionSpec, Mask
from tensorlift.specs.mixers import PoolOp

BIASES = "slopes", "distance_bias", "key_bias", "key_distance_bias"


def visible(mask: Mask, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """[queries, keys]: whether the query at each position sees the key at each position."""
    i, j = queries[:, None], keys[None, :]
    seen = j <= i if mask.causal else np.ones((len(queries), len(keys)), bool)
    if mask.window is not None:
        seen &= j > i - mask.window
    if mask.ahead is not None:
        seen &= j < i + mask.ahead
    if mask.chunk is not None:
        seen &= j // mask.chunk == i // mask.chunk
    return seen


def score_bias(
    mask: Mask,
    queries: int,
    keys: int,
    slopes: np.ndarray | None = None,
    distance_bias: np.ndarray | None = None,
    key_bias: np.ndarray | None = None,
    key_distance_bias: np.ndarray | None = None,
    buckets: tuple[int, ...] | None = None,
) -> np.ndarray:
    """[heads or 1, queries, keys]: all that is added to the scores, with −∞ for the keys that the mask hides."""
    i, j = np.arange(queries), np.arange(keys)
    bias, distances = np.zeros((1, queries, keys)), (i[:, None] - j)[None]
    if slopes is not None:
        bias = bias - slopes[:, None, None] * np.abs(distances)
    columns = np.take(buckets, distances + len(buckets) // 2, mode="clip") if buckets else distances
    if distance_bias is not None:
        bias = bias + np.take_along_axis(distance_bias, columns.clip(0, distance_bias.shape[-1] - 1), axis=-1)
    if key_distance_bias is not None:
        bias = bias + np.take_along_axis(key_distance_bias, columns.mT.clip(0, key_distance_bias.shape[-1] - 1), -1).mT
    if key_bias is not None:
        bias = bias + key_bias
    return np.where(visible(mask, i, j), bias, -np.inf)


def attention(spec: AttentionSpec, read: Reader) -> np.ndarray:
    q, k, v = (x.reshape(-1, *x.shape[-2:]) for x in map(read, (spec.q, spec.k, spec.v)))
    k, v = k.repeat(spec.group, axis=0), v.repeat(spec.group, axis=0)
    scores = spec.scale * (q @ k.mT)
    if spec.softcap is not None:
        scores = spec.softcap * np.tanh(scores / spec.softcap)
    biases = {name: read(symbol) for name in BIASES if (symbol := getattr(spec, name))}
    bias = score_bias(spec.mask, q.shape[1], k.shape[1], buckets=spec.buckets or None, **biases)
    scores = np.where(bias == -np.inf, -np.inf, scores + bias)
    if spec.sinks is None:
        return np.where((bias == -np.inf).all(-1, keepdims=True), 0, softmax(scores)) @ v
    sink_column = np.broadcast_to(read(spec.sinks).reshape(len(q), -1, 1), (*scores.shape[:2], 1))
    return softmax(np.concatenate([scores, sink_column], axis=-1))[..., :-1] @ v


def pool(op: PoolOp, x: np.ndarray, axis: int) -> np.ndarray:
    if op in ("first", "last"):
        return x.take([0 if op == "first" else -1], axis)
    return getattr(np, op)(x, axis, keepdims=True)


def causal_conv(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    taps, tokens = weight.shape[1], x.shape[-1]
    padded = np.pad(x, [(0, 0), (0, 0), (taps - 1, 0)])
    return np.sum([weight[:, tap, None] * padded[..., tap : tap + tokens] for tap in range(taps)], axis=0)


def gated_delta(q: np.ndarray, k: np.ndarray, v: np.ndarray, g: np.ndarray, beta: np.ndarray) -> np.ndarray:
    """Before scaling."""
    batch, tokens, heads, value_size = v.shape
    q, k = (x.repeat(heads // x.shape[2], axis=2) for x in (q, k))
    state, y = np.zeros((batch, heads, k.shape[-1], value_size)), np.empty(v.shape)
    for t in range(tokens):
        state *= np.exp(g[:, t, :, None, None])
        error = v[:, t] - np.einsum("bhkv,bhk->bhv", state, k[:, t])
        state += np.einsum("bh,bhk,bhv->bhkv", beta[:, t], k[:, t], error)
        y[:, t] = np.einsum("bhkv,bhk->bhv", state, q[:, t])
    return y
