"""The meaning of the row idioms. Each works along the last axis."""

from collections.abc import Callable

import numpy as np

from tensorlift import specs
from tensorlift.errors import TensorliftError
from tensorlift.reference.pointwise import apply_fold, silu
from tensorlift.specs import Spec, Symbol

Reader = Callable[[Symbol], np.ndarray]


def compute(spec: Spec, read: Reader) -> np.ndarray:
    def optional(symbol: Symbol | None, default: float) -> np.ndarray | float:
        return default if symbol is None else read(symbol)

    match spec:
        case specs.SwiGluSpec():
            return silu(read(spec.gate)) * read(spec.up)
        case specs.L2NormSpec():
            return l2_norm(read(spec.x).reshape(-1, spec.cols), float(spec.eps))
        case specs.ReductionSpec(eps=None):
            return softmax(read(spec.x).reshape(-1, spec.cols))
        case specs.ReductionSpec(eps=specs.Epsilon(eps)):
            return rms_norm(read(spec.x).reshape(-1, spec.cols), eps) * (spec.offset + optional(spec.weight, 1))
        case specs.LayerNormSpec():
            normal = layer_norm(read(spec.x).reshape(-1, spec.cols), float(spec.eps))
            return normal * optional(spec.weight, 1) + optional(spec.bias, 0)
        case specs.LinearSpec():
            return read(spec.x) @ read(spec.weight).T + optional(spec.bias, 0)
        case specs.EmbeddingSpec():
            return read(spec.table)[read(spec.ids).astype(np.int64)]
        case specs.RopeSpec():
            return rope(read(spec.x), read(spec.cos), read(spec.sin), spec.interleaved)
    raise TensorliftError(f"{spec} has no reference")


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
