"""The meaning of the row idioms. Each works along the last axis."""

import numpy as np

from tensorlift.reference.pointwise import apply_fold


def l2_norm(x: np.ndarray, eps: float) -> np.ndarray:
    return x / np.sqrt((x * x).sum(-1, keepdims=True) + eps)


def rms_norm(x: np.ndarray, eps: float) -> np.ndarray:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


def layer_norm(x: np.ndarray, eps: float) -> np.ndarray:
    return rms_norm(x - x.mean(-1, keepdims=True), eps)


def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - apply_fold("amax", x))
    return weights / weights.sum(-1, keepdims=True)


def rotation_partners(width: int, interleaved: bool) -> tuple[np.ndarray, np.ndarray]:
    """For each column, the column it is paired with and that one's sign in the rotation."""
    columns = np.arange(width)
    partners = columns ^ 1 if interleaved else (columns + width // 2) % width
    return partners, np.where(partners > columns, -1.0, 1.0)


def rope(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, interleaved: bool) -> np.ndarray:
    partners, signs = rotation_partners(x.shape[-1], interleaved)
    return x * cos + x[..., partners] * signs * sin
