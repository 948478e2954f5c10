"""The least that each kind of step costs, on any backend."""

from tensorlift.backends.image import Cost
from tensorlift.plan.steps import AttentionStep, ConvStep, DeltaStep, MatmulStep


def matmul(step: MatmulStep, experts: int, outputs: int, depth: int, row_bytes: float, dtype: str) -> Cost:
    rows = len(step.matrices) * outputs
    return Cost(2 * step.repeat * rows * depth, bytes=int(min(step.repeat, experts) * rows * row_bytes), dtype=dtype)


def attention(step: AttentionStep, dtype: str) -> Cost:
    (heads, size), (key_heads, value_size) = step.inputs[0].columns.shape, step.inputs[2].columns.shape
    return Cost(
        operations_per_key=2 * heads * (size + value_size),
        bytes_per_key=key_heads * (size + value_size) * (4 if dtype == "float32" else 2),
        reach=step.mask.window or step.mask.chunk,
        dtype=dtype,
    )


def conv(step: ConvStep) -> Cost:
    elements = step.inputs[1].columns[step.right_taps :].size
    return Cost(2 * elements, bytes=8 * elements)


def delta(step: DeltaStep) -> Cost:
    elements = step.inputs[0].columns.shape[1] * step.output.buffer.width
    return Cost(7 * elements, bytes=4 * elements)
