"""The meaning of routing and experts."""

import numpy as np


def top_k(x: np.ndarray, k: int) -> np.ndarray:
    """NaN counts as the largest value, as in PyTorch."""
    return np.argsort(-np.where(np.isnan(x), np.inf, x), axis=-1, kind="stable")[..., :k].astype(np.float64)


def gather(x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return np.take_along_axis(x, indices.astype(np.int64), axis=-1)


def expert_linear(x: np.ndarray, ids: np.ndarray, weight: np.ndarray) -> np.ndarray:
    rows, ids = x.reshape(ids.size, -1), ids.ravel()
    y = np.empty((len(rows), weight.shape[1]))
    for expert in np.unique(ids):
        y[ids == expert] = rows[ids == expert] @ weight[int(expert)].T
    return y
