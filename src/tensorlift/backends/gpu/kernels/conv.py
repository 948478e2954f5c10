"""The causal convolution."""

import triton.language as tl

from tensorlift.backends.gpu.formulas import Binding
from tensorlift.backends.gpu.kernels.base import at, span_of_row
from tensorlift.backends.gpu.kernels.pointwise import ElementKernel, epilogue, own_tile
from tensorlift.backends.gpu.kernels.ring import Ring, recalled, runs_of
from tensorlift.backends.gpu.maths import Int, Many, Pointer, kernel, load, typed


class ConvKernel(ElementKernel, frozen=True):
    """y = epilogue(Σⱼ weights [taps, channels] at j · x, operands). `right_taps` more serve a preview."""

    ring: Ring
    epilogue: Binding
    right_taps: int = 0

    name = "causal_conv"


@ConvKernel.runs
@kernel
def _conv(
    K: tl.constexpr, rows: Int, segments: Pointer, owners: Pointer, offset: Int, y: Pointer, x: Pointer,
    weights: Pointer, operands: Many,
) -> None:  # fmt: skip
    channels: tl.constexpr = K.width
    row, col, mask = own_tile(rows, channels)
    span, position = span_of_row(segments, owners, row, rows)
    taps, total = typed(weights, "float32") + col, tl.zeros(mask.shape, tl.float32)
    for tap in range(K.ring.history + 1):
        past = recalled(K.ring, "x", span, offset, x, position - K.ring.history + tap, 0, col, row < rows)
        total += past * load(taps + tap * channels, col < channels)
    for step in range(1, K.right_taps + 1):
        seen = mask & span.previews & (row + step < span.first_row + span.rows)
        later = load(at(runs_of(K.ring, "x"), x, row + step, 0) + col, seen)
        total += later * load(taps + (K.ring.history + step) * channels, col < channels)
    result = epilogue(K.epilogue, (total,), operands, row, col, mask)
    tl.store(y + row * channels + col, result, mask)
