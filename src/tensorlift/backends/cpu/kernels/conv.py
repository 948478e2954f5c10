"""The causal convolution."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import Epilogue, RowEmitter
from tensorlift.backends.cpu.kernels.ring import Ring
from tensorlift.backends.cpu.kernels.spans import spans
from tensorlift.backends.cpu.values import Int, Pointer, Variable


@dataclass(frozen=True)
class ConvKernel:
    """y = epilogue(Σⱼ weights [taps, channels] at j · x, operands). `right_taps` more serve a preview."""

    name: ClassVar[str] = "causal_conv"

    ring: Ring
    epilogue: Epilogue
    right_taps: int = 0

    def emit(
        self,
        k: Kernel,
        segments: Pointer,
        ring_offset: Int,
        y: Pointer,
        sources: Mapping[str, Pointer],
        weights: Pointer,
        operands: Mapping[str, Pointer],
    ) -> None:
        x, runs, taps = sources["x"], self.ring["x"], self.ring.history + 1
        channels = len(runs) * runs.size
        for span in spans(k, segments):
            for item in k.share(span.rows * len(runs)):
                token, group = item // len(runs), item % len(runs)
                row, left, oldest = span.first_row + token, group * runs.size, span.position + token - (taps - 1)
                window = [
                    self.ring.read(span.recurrent + ring_offset, span, x, "x", oldest + tap, group)
                    for tap in range(taps)
                ]
                later = span.previews.select((span.rows - 1 - token).min(self.right_taps), 0)
                for lanes in k.vectors(runs.size):
                    (window[-1] + (runs.stride + lanes.start)).prefetch(level=2)
                    total = Variable(k.vector(0.0))
                    for tap, source in enumerate(window):
                        total.value = source[lanes].fma((weights + (tap * channels + left))[lanes], total.value)
                    for step in k.range(later) if self.right_taps else ():
                        weight = (weights + ((taps + step) * channels + left))[lanes]
                        total.value = runs.at(x, row + 1 + step, group)[lanes].fma(weight, total.value)
                    inputs = self.epilogue.operands_at(operands, row, left) | {"x": total.value}
                    (y + (row * channels + left))[lanes] = RowEmitter(k, self.epilogue.formula, inputs)(lanes)
