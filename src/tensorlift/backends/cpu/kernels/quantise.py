"""Weights to and from the quantised form, one group at a time."""

from dataclasses import dataclass

import numpy as np

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import ROUNDER, narrowed, widened
from tensorlift.backends.cpu.kernels.rotation import LEAST_ABSMAX, fold, mix_blocks, rotate_blocks
from tensorlift.backends.cpu.values import I8, I32, Float, Int, Pointer, Variable
from tensorlift.plan.statics import FloatType
from tensorlift.weights.quantised import BLOCK, MOST_MULTIPLIER, QuantisedPanels


def dequantise(k: Kernel, panels: QuantisedPanels, y: Pointer, stored: Pointer, factors: Pointer, column: Int) -> None:
    """One output's weights in the group that starts at `stored`."""
    steps = k.scratch("int32", panels.group_steps)
    for first in k.range(0, panels.group_steps, panels.bundle_steps):
        words = [(stored + panels.word_offset(first, n)).cast("int32")[column] for n in range(panels.bundle_words)]
        for number, step in enumerate(panels.unbundled(words)):
            steps[first + number] = step
    for block in k.range(panels.blocks):
        scale = widened(stored.cast("bfloat16")[column], "bfloat16")
        if panels.has_multipliers:
            scale *= (stored + panels.multipliers_offset(block))[column].to_float()
        for lanes in k.whole_vectors(BLOCK):
            codes = (steps.cast("byte") + block * BLOCK)[lanes].resized(I32)
            (y + block * BLOCK)[lanes] = (codes - panels.zero).to_float() * scale
    rotate_blocks(k, panels.blocks, y, y)
    mix_blocks(k, panels.blocks, y)
    for lanes in k.vectors(panels.group_depth):
        y[lanes] *= factors[lanes]


@dataclass(frozen=True)
class QuantiseKernel:
    """Packs `rows` rows of a matrix into panels that lie `stride` bytes apart.

    `inverses` undo the factors, and the rotation's gain.
    """

    source: FloatType
    layout: QuantisedPanels  # of any depth

    def emit(
        self, k: Kernel, packed: Pointer, stride: Int, inverses: Pointer, matrix: Pointer, rows: Int, depth: Int
    ) -> None:
        layout = self.layout
        group = k.scratch("float32", layout.group_depth)
        for row in k.share(rows):
            for number in k.range(depth.ceil_div(layout.group_depth)):
                start = number * layout.group_depth
                self._read(k, group, matrix.cast(self.source) + (row * depth + start), depth - start)
                rotate_blocks(k, layout.blocks, group, group, inverses + start)
                mix_blocks(k, layout.blocks, group)
                target = packed.cast("byte") + (row // layout.width * stride + number * layout.group_bytes)
                self._write(k, target, row % layout.width, group)

    def _read(self, k: Kernel, group: Pointer, source: Pointer, remaining: Int) -> None:
        for lanes in k.vectors(self.layout.group_depth):
            group[lanes] = 0.0
        for lanes in k.vectors(remaining.min(self.layout.group_depth)):
            group[lanes] = widened(source[lanes], source.dtype)

    def _write(self, k: Kernel, target: Pointer, column: Int, group: Pointer) -> None:
        layout, search = self.layout, _Search(k, self.layout, group)
        steps, scale = k.scratch("int32", layout.group_steps), search.best_scale()
        target.cast("bfloat16")[column] = narrowed(scale, "bfloat16")
        for block in k.range(layout.blocks):
            multiplier, _ = search.best_multiplier(block, scale)
            if layout.has_multipliers:
                (target + layout.multipliers_offset(block))[column] = multiplier.to_int().resized(I8)
            for lanes, x in zip(k.whole_vectors(BLOCK), search.block(block), strict=True):
                code = nearest_level(x * (1.0 / (scale * multiplier)), layout.zero).to_int() + layout.zero
                (steps.cast("byte") + block * BLOCK)[lanes] = code.resized(I8)
        for first in k.range(0, layout.group_steps, layout.bundle_steps):
            for number, word in enumerate(layout.bundled([steps[first + n] for n in range(layout.bundle_steps)])):
                (target + layout.word_offset(first, number)).cast("int32")[column] = word


class _Search:
    """Of the steps that put an extreme weight near the lowest code, it finds the one with the least squared error."""

    def __init__(self, k: Kernel, layout: QuantisedPanels, group: Pointer) -> None:
        self._k, self._layout, self._group = k, layout, group
        self._extremes = k.scratch("float32", layout.blocks)
        extreme = Variable(k.scalar(-LEAST_ABSMAX))
        for block in k.range(layout.blocks):
            highest, lowest = fold(Float.max, self.block(block)), fold(Float.min, self.block(block))
            self._extremes[block] = own = (highest > -lowest).select(highest, lowest)
            extreme.value = (abs(own) > abs(extreme.value)).select(own, extreme.value)
        self._extreme = extreme.value

    def block(self, number: Int) -> list[Float]:
        return [(self._group + number * BLOCK)[lanes] for lanes in self._k.whole_vectors(BLOCK)]

    def best_scale(self) -> Float:
        k, zero = self._k, self._layout.zero
        if self._layout.has_multipliers:
            levels = np.linspace(7.6, 9.0, 4) * MOST_MULTIPLIER
        else:
            # Beside 128 levels, more candidates would round to the same bfloat16.
            levels = np.linspace(zero - 1.5, zero + 1.5, min(16, 512 // zero))
        best, least = Variable(self._extreme), Variable(k.scalar(np.inf))
        for candidate in k.range(len(levels)):
            level = candidate.to_float() * (levels[1] - levels[0]) + levels[0]
            scale, error = round_to_bfloat16(-self._extreme / level), Variable(k.scalar(0.0))
            for block in k.range(self._layout.blocks):
                error.value += self.best_multiplier(block, scale)[1]
            best.value = (error.value < least.value).select(scale, best.value)
            least.value = least.value.min(error.value)
        return best.value

    def best_multiplier(self, block: Int, scale: Float) -> tuple[Float, Float]:
        """With its error."""
        k = self._k
        if not self._layout.has_multipliers:
            return k.scalar(1.0), self._error(block, scale)
        ideal = self._extremes[block] / (scale * -self._layout.zero)
        nearest = (abs(ideal) + ROUNDER) - ROUNDER
        best, least = Variable(k.scalar(1.0)), Variable(k.scalar(np.inf))
        for offset in k.range(-2, 2):
            multiplier = (nearest + offset.to_float()).max(1.0).min(MOST_MULTIPLIER).with_sign_of(ideal)
            error = self._error(block, scale * multiplier)
            best.value, least.value = (error < least.value).select(multiplier, best.value), least.value.min(error)
        return best.value, least.value

    def _error(self, block: Int, step: Float) -> Float:
        in_steps = [x * (1.0 / step) for x in self.block(block)]
        misses = [nearest_level(x, self._layout.zero) - x for x in in_steps]
        relative = step / self._extreme  # Squaring the step itself could overflow.
        return fold(Float.__add__, [x * x for x in misses]) * relative * relative


def round_to_bfloat16(x: Float) -> Float:
    return widened(narrowed(x, "bfloat16"), "bfloat16")


def nearest_level(x: Float, zero: int) -> Float:
    return (x.max(-zero).min(zero - 1) + ROUNDER) - ROUNDER
