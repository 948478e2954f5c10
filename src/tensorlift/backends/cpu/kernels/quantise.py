"""To and from the quantised form, one group at a time. A group is a list of vectors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import ROUNDER, narrowed, widened
from tensorlift.backends.cpu.values import I8, I32, Float, Int, Pointer, V, Variable
from tensorlift.weights.packing import FloatType
from tensorlift.weights.quantised import GROUP, STEPS, QuantisedPanels

# Keeps the scale of an all-zero group invertible.
_LEAST_PEAK = 1e-30

Group = list[Float]


def _hadamard(group: Group) -> Group:
    k = group[0].k
    for span in (1 << stage for stage in range(GROUP.bit_length() - 1)):
        if span < k.lanes:
            signs = k.floats([-1.0 if lane & span else 1.0 for lane in range(k.lanes)])
            group = [x.times_plus(signs, _partners(x, span)) for x in group]
        else:
            apart = span // k.lanes
            group = [group[n ^ apart] - x if n & apart else x + group[n ^ apart] for n, x in enumerate(group)]
    return group


def _partners(x: Float, span: int) -> Float:
    return x.shuffled([lane ^ span for lane in range(x.k.lanes)])


def _times(group: Group, factors: Pointer) -> Group:
    return [x * factors[lanes] for x, lanes in zip(group, factors.k.whole_vectors(GROUP), strict=True)]


def _fold(combine: Callable[[V, V], V], group: list[V]) -> V:
    return reduce(combine, group).across(combine)


def rotate_row(rotated: Pointer, x: Pointer, factors: Pointer) -> Float:
    """Rotates a group of a row, and returns the peak that its codes must reach. A NaN makes that NaN.

    The sum of two neighbours must fit in a byte too. Their products with two codes then add up within 16 bits, which
    is what CPUs without a byte dot product offer.
    """
    places = x.k.whole_vectors(GROUP)
    group = _hadamard(_times([x[lanes] for lanes in places], factors))
    for lanes, value in zip(places, group, strict=True):
        rotated[lanes] = value
    return _fold(Float.max, [abs(v).max(abs(v + _partners(v, 1))) for v in group])


def row_scale(peak: Float) -> Float:
    """Without its last two bits, a scale has an exact product with the rounder."""
    return ((peak.max(_LEAST_PEAK) * (1 / 127)).bits() & -4).as_float()


def round_row(codes: Pointer, rotated: Pointer, factor: Float) -> Int:
    """Writes a group as signed bytes, and returns their sum."""
    places = codes.k.whole_vectors(GROUP)
    rounded = [rotated[lanes].times_plus(factor, ROUNDER).bits() for lanes in places]
    for lanes, bits in zip(places, rounded, strict=True):
        codes[lanes] = bits.resized(I8)
    # The rounder's own bits, 64 times over, end in 28 zeros.
    return (_fold(Int.__add__, rounded) << 4).shifted_keeping_sign(4)


def dequantise(k: Kernel, panels: QuantisedPanels, stored: Pointer, factors: Pointer, column: Int) -> Group:
    """One output's weights in the group that starts at `stored`."""
    steps = k.scratch("int32", STEPS)
    for bundle in k.range(panels.bundles):
        words = [(stored + panels.word_offset(bundle, n)).cast("int32")[column] for n in range(panels.bundle_words)]
        for number, step in enumerate(panels.unbundled(words)):
            steps[bundle * panels.bundle_steps + number] = step
    scale = widened(stored.cast("bfloat16")[column], "bfloat16")
    codes = [steps.cast("byte")[lanes].resized(I32) for lanes in k.whole_vectors(GROUP)]
    return _times([x * scale for x in _hadamard([(code - panels.zero).to_float() for code in codes])], factors)


@dataclass(frozen=True)
class QuantiseKernel:
    """Packs `rows` rows of a matrix into panels that lie `stride` bytes apart. `inverses` are 1/(GROUP · factors)."""

    source: FloatType
    bits: int
    width: int

    def emit(
        self, k: Kernel, packed: Pointer, stride: Int, inverses: Pointer, matrix: Pointer, rows: Int, depth: Int
    ) -> None:
        layout = QuantisedPanels(self.bits, self.width, GROUP)
        steps = k.scratch("int32", STEPS)
        for row in k.share(rows):
            column, stored = row % self.width, Variable(row // self.width * stride)
            for start in k.range(0, depth, GROUP):
                group = self._read(k, matrix.cast(self.source) + (row * depth + start), depth - start)
                group = _hadamard(_times(group, inverses + start))
                scale, target = self._best_scale(k, group, layout.zero), packed.cast("byte") + stored.value
                target.cast("bfloat16")[column] = narrowed(scale, "bfloat16")
                for lanes, x in zip(k.whole_vectors(GROUP), group, strict=True):
                    code = _nearest(x * (1.0 / scale), layout.zero).to_int() + layout.zero
                    steps.cast("byte")[lanes] = code.resized(I8)
                for bundle in k.range(layout.bundles):
                    loose = [steps[bundle * layout.bundle_steps + n] for n in range(layout.bundle_steps)]
                    for number, word in enumerate(layout.bundled(loose)):
                        (target + layout.word_offset(bundle, number)).cast("int32")[column] = word
                stored.value += layout.group_bytes

    def _read(self, k: Kernel, source: Pointer, remaining: Int) -> Group:
        padded = k.scratch("float32", GROUP)
        for lanes in k.whole_vectors(GROUP):
            padded[lanes] = 0.0
        for lanes in k.vectors(remaining.min(GROUP)):
            padded[lanes] = widened(source[lanes], source.dtype)
        return [padded[lanes] for lanes in k.whole_vectors(GROUP)]

    def _best_scale(self, k: Kernel, group: Group, zero: int) -> Float:
        """Of the scales that put the extreme weight near the lowest code, the one with the least squared error."""
        highest, lowest = _fold(Float.max, group), _fold(Float.min, group)
        extreme = (highest > -lowest).select(highest, lowest.min(-_LEAST_PEAK))
        # Beside 128 levels, more candidates would round to the same bfloat16.
        candidates = min(16, 512 // zero)
        best, least = Variable(extreme), Variable(k.scalar(np.inf))
        for candidate in k.range(candidates):
            levels = candidate.to_float() * (3 / (candidates - 1)) + (zero - 1.5)
            scale = widened(narrowed(-extreme / levels, "bfloat16"), "bfloat16")
            misses = [_nearest(x, zero) - x for x in (x * (1.0 / scale) for x in group)]
            relative = scale / extreme  # Squaring the scale itself could overflow.
            error = _fold(Float.__add__, [x * x for x in misses]) * relative * relative
            best.value, least.value = (error < least.value).select(scale, best.value), least.value.min(error)
        return best.value


def _nearest(x: Float, zero: int) -> Float:
    return (x.max(-zero).min(zero - 1) + ROUNDER) - ROUNDER
