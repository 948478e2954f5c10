"""The least that each kind of step costs, on any backend."""

import math

from tensorlift.backends.image import Cost
from tensorlift.plan.steps import AttentionStep, ConvStep, DeltaStep, MatmulStep, ScanStep


def matmul(step: MatmulStep, experts: int, outputs: int, depth: int, row_bytes: float, dtype: str) -> Cost:
    rows = len(step.matrices) * outputs
    return Cost(2 * step.repeat * rows * depth, bytes=int(min(step.repeat, experts) * rows * row_bytes), dtype=dtype)


def reach(step: AttentionStep) -> int | None:
    """How far it looks back."""
    return step.mask.window or step.mask.chunk


def attention(step: AttentionStep, kv: str = "auto", is_latent: bool = False) -> Cost:
    """`is_latent` says that the cache holds only keys."""
    (heads, size), (key_heads, value_size) = step.q.shape, step.v.shape
    stored = size if is_latent else size + value_size
    # In 8 bits, a key and a value each have a bfloat16 scale.
    head_bytes = stored + 4 if kv == "int8" else stored * (4 if step.cache_type == "float32" else 2)
    return Cost(
        operations_per_key=2 * heads * (size + value_size),
        bytes_per_key=key_heads * head_bytes,
        reach=reach(step),
        dtype=step.cache_type,
    )


def text_attention(step: AttentionStep, dtype: str) -> Cost:
    """An encoder's, which reads no cache."""
    seen = step.mask.window and step.mask.window + (step.mask.ahead or 1) - 1
    return Cost(operations_per_key=attention(step).operations_per_key, reach=seen or step.mask.chunk, dtype=dtype)


def conv(step: ConvStep) -> Cost:
    elements = step.weights.columns[step.right_taps :].size
    return Cost(2 * elements, bytes=8 * elements)


def delta(step: DeltaStep) -> Cost:
    elements = step.q.shape[1] * step.v.size
    return Cost(7 * elements, bytes=4 * elements)


def scan(step: ScanStep) -> Cost:
    """A multiplication and an addition for each element that a sweep stores, and for each that it folds."""
    sweeps = step.sweeps
    elements = sum(math.prod(x.shape) * x.depth * (bool(x.stored) + bool(x.folded)) for x in sweeps.each_token)
    weights = sum(view.size for view in step.operands.values() if view.is_shared)
    return Cost(2 * sweeps.items * elements, bytes=4 * (sweeps.items * sweeps.state_floats + weights))
