"""The measures in which the numerics contract is stated."""

import numpy as np

FLOAT32_LIMIT = 1e-4


def relative_rms_error(actual: np.ndarray, expected: np.ndarray) -> float:
    error, size = (sum(np.square(row, dtype=np.float64).sum() for row in x) for x in (actual - expected, expected))
    return float(np.sqrt(error / size)) if error else 0.0


def kl_divergences(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """KL(expected ‖ actual) for each row of logits."""

    def log_softmax(logits: np.ndarray) -> np.ndarray:
        shifted = logits.astype(np.float64) - logits.max()
        return shifted - np.log(np.exp(shifted).sum())

    pairs = zip(map(log_softmax, expected), map(log_softmax, actual), strict=True)
    return np.array([np.exp(p) @ (p - q) for p, q in pairs])
