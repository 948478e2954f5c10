"""The meaning of the idioms that mix tokens."""

import numpy as np

from tensorlift.reference.rows import softmax
from tensorlift.specs import AttentionSpec, Mask


def visible(mask: Mask, queries: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """[queries, keys]: whether the query at each position sees the key at each position."""
    i, j = queries[:, None], keys[None, :]
    seen = j <= i if mask.causal else np.ones((len(queries), len(keys)), bool)
    if mask.window is not None:
        seen &= j > i - mask.window
    if mask.chunk is not None:
        seen &= j // mask.chunk == i // mask.chunk
    return seen


def attention(spec: AttentionSpec, q: np.ndarray, k: np.ndarray, v: np.ndarray, sinks: np.ndarray | None) -> np.ndarray:
    q, k, v = (x.reshape(-1, *x.shape[-2:]) for x in (q, k, v))
    k, v = k.repeat(spec.group, axis=0), v.repeat(spec.group, axis=0)
    scores = spec.scale * (q @ k.mT)
    if spec.softcap is not None:
        scores = spec.softcap * np.tanh(scores / spec.softcap)
    scores = np.where(visible(spec.mask, np.arange(q.shape[1]), np.arange(k.shape[1])), scores, -np.inf)
    if sinks is None:
        return softmax(scores) @ v
    sink_column = np.broadcast_to(sinks.reshape(-1, 1, 1), (*scores.shape[:2], 1))
    return softmax(np.concatenate([scores, sink_column], axis=-1))[..., :-1] @ v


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
