"""The meaning of a block's preview. Rows come first, and there is no batch."""

import numpy as np

from tensorlift.reference.experts import top_k
from tensorlift.reference.rows import softmax
from tensorlift.specs import CoresetSpec, GdnPreviewWeights
from tensorlift.specs.preview import HISTORY_ROWS


def right_taps(x: np.ndarray, conv_right: np.ndarray) -> np.ndarray:
    """What the later rows of x [n, C] add to the causal convolution."""
    weights, total = conv_right.reshape(x.shape[1], -1), np.zeros(x.shape)
    for distance in range(1, weights.shape[1] + 1):
        total[:-distance] += weights[:, distance - 1] * x[distance:]
    return total


def gdn_preview(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, recalled: np.ndarray, weights: GdnPreviewWeights[np.ndarray]
) -> np.ndarray:
    """q and k are [n, Hv, Dk], and v [n, Hv, Dv]. `recalled` is the history slot's value for each row and head."""
    scores = weights.logit_scale[:, None] * np.einsum("thk,shk->ths", q, k)
    history = weights.history_bias + weights.history_c * np.log(len(q) / HISTORY_ROWS)
    p = softmax(np.concatenate([scores, np.broadcast_to(history[:, None], (*scores.shape[:2], 1))], -1))
    return np.einsum("ths,shv->thv", p[..., :-1], v) + p[..., -1:] * recalled


def coreset(spec: CoresetSpec, logits: np.ndarray) -> np.ndarray:
    """The router's logits [n, E], with −∞ for the experts that the block leaves out."""
    p = softmax(logits)
    chosen = top_k(p, spec.k).astype(np.int64)
    mass = np.bincount(chosen.ravel(), np.take_along_axis(p, chosen, -1).ravel(), p.shape[1])
    order = np.argsort(-mass, kind="stable")
    reached = np.cumsum(mass[order])
    kept = order[: 1 + np.count_nonzero(reached[:-1] < spec.top_p * reached[-1])]
    return np.where(np.isin(np.arange(len(mass)), kept), logits, -np.inf)
