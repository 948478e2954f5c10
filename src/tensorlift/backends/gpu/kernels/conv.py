"""The causal convolution."""

import triton.language as tl

from tensorlift.backends.gpu.formulas import Binding
from tensorlift.backends.gpu.kernels.base import Counts, Kernel, at, span_of_row
from tensorlift.backends.gpu.kernels.pointwise import epilogue, own_tile, tile_grid
from tensorlift.backends.gpu.kernels.ring import Ring, recalled, runs_of
from tensorlift.backends.gpu.maths import Int, Many, Pointer, kernel, load, typed


class ConvKernel(Kernel, frozen=True):
    """y = epilogue(Σⱼ weights [taps, channels] at j · x, operands). `right_taps` more serve a preview."""

    ring: Ring
    epilogue: Binding
    right_taps: int = 0

    name = "causal_conv"

    def grid(self, counts: Counts) -> tuple[int, ...]:
        return tile_grid(counts.rows, self.ring.width)


@ConvKernel.runs
@kernel
def _conv(
    K: tl.constexpr, rows: Int, segments: Pointer, owners: Pointer, offset: Int, y: Pointer, x: Pointer,
    weights: Pointer, operands: Many,
) -> None:  # fmt: skip
    channels: tl.constexpr = K.ring.width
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
