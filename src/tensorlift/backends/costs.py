"""The least that each kind of step costs, on any backend."""

from tensorlift.backends.image import Cost
from tensorlift.plan.steps import AttentionStep, ConvStep, DeltaStep, MatmulStep


def matmul(step: MatmulStep, experts: int, outputs: int, depth: int, row_bytes: float, dtype: str) -> Cost:
    rows = len(step.matrices) * outputs
    return Cost(2 * step.repeat * rows * depth, bytes=int(min(step.repeat, experts) * rows * row_bytes), dtype=dtype)


def attention(step: AttentionStep) -> Cost:
    (heads, size), (key_heads, value_size) = step.q.shape, step.v.shape
    return Cost(
        operations_per_key=2 * heads * (size + value_size),
        bytes_per_key=key_heads * (size + value_size) * (4 if step.cache_type == "float32" else 2),
        reach=step.mask.window or step.mask.chunk,
        dtype=step.cache_type,
    )


def conv(step: ConvStep) -> Cost:
    elements = step.weights.columns[step.right_taps :].size
    return Cost(2 * elements, bytes=8 * elements)


def delta(step: DeltaStep) -> Cost:
    elements = step.q.shape[1] * step.v.size
    return Cost(7 * elements, bytes=4 * elements)
