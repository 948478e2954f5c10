"""The causal convolution."""

from dataclasses import dataclass
from typing import ClassVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import compute
from tensorlift.backends.cpu.kernels.ring import Ring
from tensorlift.backends.cpu.kernels.spans import spans
from tensorlift.backends.cpu.values import Int, Pointer, Variable
from tensorlift.plan.formula import Formula


@dataclass(frozen=True)
class ConvKernel:
    """y = epilogue(Σⱼ weights [taps, channels] at j · x, operands). `right_taps` more serve a preview."""

    name: ClassVar[str] = "causal_conv"

    ring: Ring
    epilogue: Formula
    operand_strides: tuple[int, ...]
    right_taps: int = 0

    def emit(
        self,
        k: Kernel,
        segment_count: Int,
        segments: Pointer,
        ring_offset: Int,
        y: Pointer,
        x: Pointer,
        weights: Pointer,
        operands: tuple[Pointer, ...],
    ) -> None:
        ((runs, size),), taps = self.ring.parts, self.ring.history + 1
        channels = len(runs) * size
        for span in spans(k, segment_count, segments):
            for item in k.share(span.rows * len(runs)):
                token, group = item // len(runs), item % len(runs)
                row, left, oldest = span.first_row + token, group * size, span.position + token - (taps - 1)
                sources = [
                    self.ring.read(span.recurrent + ring_offset, span, x, 0, oldest + tap, group) for tap in range(taps)
                ]
                later = span.previews.select((span.rows - 1 - token).min(self.right_taps), 0)
                for lanes in k.vectors(size):
                    (sources[-1] + (runs.stride + lanes.start)).prefetch(level=2)
                    total = Variable(k.vector(0.0))
                    for tap, source in enumerate(sources):
                        total.value = source[lanes].fma((weights + (tap * channels + left))[lanes], total.value)
                    for step in k.range(later) if self.right_taps else ():
                        weight = (weights + ((taps + step) * channels + left))[lanes]
                        total.value = runs.at(x, row + 1 + step, group)[lanes].fma(weight, total.value)
                    others = [
                        (operand + (row * stride + left))[lanes]
                        for operand, stride in zip(operands, self.operand_strides, strict=True)
                    ]
                    (y + (row * channels + left))[lanes] = compute(k, self.epilogue, [total.value, *others])
