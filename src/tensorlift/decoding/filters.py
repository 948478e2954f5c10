"""Top-k and top-p without sorting the vocabulary: a cheap bound first discards nearly every token.

Both return indices in ascending order.
"""

import numpy as np


def top_k_indices(logits: np.ndarray, k: int) -> np.ndarray:
    """The k largest logits, and any that tie with the smallest of those."""
    # The maxima of disjoint groups are different tokens, so their k-th largest is at most the true one.
    groups = min(max(1024, 4 * k), len(logits))
    maxima = logits[: len(logits) // groups * groups].reshape(-1, groups).max(axis=0)
    candidates = (logits >= _kth_largest(maxima, k)).nonzero()[0]
    values = logits[candidates]
    return candidates[values >= _kth_largest(values, k)]


def top_p_indices(weights: np.ndarray, total: float, p: float) -> np.ndarray:
    """The fewest weights that hold a share p of their `total`; of equal ones, the first. The largest is 1."""
    # Weights below the bound sum to less than (1 - p) * total, so the nucleus never needs them.
    bound = (1 - p) * total / len(weights)
    candidates = (weights >= min(bound, 1)).nonzero()[0]
    values = weights[candidates]
    descending = np.sort(values)[::-1]
    size = min(int(descending.cumsum(dtype=np.float64).searchsorted(p * total)) + 1, len(values))
    cutoff = descending[size - 1]
    keep = values >= cutoff
    if surplus := np.count_nonzero(keep) - size:
        keep[np.flatnonzero(values == cutoff)[-surplus:]] = False
    return candidates[keep]


def _kth_largest(values: np.ndarray, k: int) -> np.float32:
    return np.partition(values, -k)[-k]
