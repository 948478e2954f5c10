"""Rounds a group of weights with error feedback (GPTQ), and chooses its steps by the error that is left after it.

With the inputs' covariance as M·D·Mᵀ for a unit upper triangle M, a row's errors e = weights − rounded cost

    Σₖ Dₖ·(eₖ + Σⱼ eⱼ·Mⱼₖ)²,    j < k

So column k is rounded to what makes its own term least. Each lane has a row of its own.
"""

from dataclasses import dataclass

import numpy as np

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import ROUNDER
from tensorlift.backends.cpu.kernels.quantise import nearest_level, round_to_bfloat16
from tensorlift.backends.cpu.kernels.rotation import LEAST_ABSMAX
from tensorlift.backends.cpu.values import I8, Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.weights.quantised import BLOCK, MOST_MULTIPLIER, QuantisedPanels

# Steps that are tried side by side. Their sums hide each other's latency.
_CANDIDATES = 6


class _Vectors:
    """An array of vectors in scratch memory."""

    def __init__(self, k: Kernel, count: int) -> None:
        self._memory, self._lanes = k.scratch("float32", count * k.lanes), k.lanes

    def __getitem__(self, number: Index) -> Float:
        return self._memory[Lanes(number * self._lanes)]

    def __setitem__(self, number: Index, value: Float) -> None:
        self._memory[Lanes(number * self._lanes)] = value


@dataclass(frozen=True)
class FeedbackKernel:
    """The arrays are [a group's columns, rows], except for `scales` [rows] and `multipliers` [blocks, rows].

    `weights` become the errors. `targets` are the weights plus what earlier groups have fed forward.
    `feedback` is this group's part of Mᵀ, and `costs` its part of D. The rows fill whole vectors.
    """

    layout: QuantisedPanels  # of any depth and width

    def emit(
        self,
        k: Kernel,
        codes: Pointer,
        scales: Pointer,
        multipliers: Pointer,
        weights: Pointer,
        targets: Pointer,
        feedback: Pointer,
        costs: Pointer,
        rows: Int,
    ) -> None:
        layout, search = self.layout, _Search(k, self.layout, feedback, costs)
        for vector in k.share(rows // k.lanes):

            def at(column: Index, vector: Int = vector) -> Lanes:
                return Lanes(column * rows + vector * k.lanes)

            for column in k.range(layout.group_depth):
                search.weights[column], search.targets[column] = weights[at(column)], targets[at(column)]
            scales[at(0)] = scale = search.best_scale()
            for block in k.range(layout.blocks):
                multiplier = search.best_multipliers[block] if layout.has_multipliers else k.vector(1.0)
                multipliers[at(block)] = multiplier
                for column in k.range(block * BLOCK, (block + 1) * BLOCK):
                    weights[at(column)] = error = search.best_errors[column]
                    level = nearest_level((search.weights[column] - error) / (scale * multiplier), layout.zero)
                    codes.cast("byte")[at(column)] = (level.to_int() + layout.zero).resized(I8)


class _Search:
    """A trial rounds the whole group, a span at a time. A span is the columns that share a step."""

    def __init__(self, k: Kernel, layout: QuantisedPanels, feedback: Pointer, costs: Pointer) -> None:
        self._k, self._layout, self._feedback, self._costs = k, layout, feedback, costs
        self._span = BLOCK if layout.has_multipliers else layout.group_depth
        self.weights, self.targets, self._errors, self.best_errors = (_Vectors(k, layout.group_depth) for _ in range(4))
        self._multipliers, self.best_multipliers = _Vectors(k, layout.blocks), _Vectors(k, layout.blocks)
        self._fed, self._tried = _Vectors(k, self._span), _Vectors(k, self._span * _CANDIDATES)

    def best_scale(self) -> Float:
        """It leaves that trial's errors and multipliers in `best_errors` and `best_multipliers`."""
        k, layout = self._k, self._layout
        self._extreme = self._extreme_of(self.targets, layout.group_depth)
        best, least = Variable(self._extreme), Variable(k.vector(np.inf))
        for trial in k.range({4: 4, 6: 2, 8: 1}[layout.bits]):
            scale, cost = (self._try_multipliers if layout.has_multipliers else self._try_scales)(trial.to_float())
            is_better = (cost < least.value) | k.vector(0.0).equals(trial.to_float())
            for column in k.range(layout.group_depth):
                self.best_errors[column] = is_better.select(self._errors[column], self.best_errors[column])
            for block in k.range(layout.blocks):
                self.best_multipliers[block] = is_better.select(self._multipliers[block], self.best_multipliers[block])
            best.value, least.value = is_better.select(scale, best.value), least.value.min(cost)
        return best.value

    def _try_scales(self, trial: Float) -> tuple[Float, Float]:
        """Each puts the extreme weight near the lowest code."""
        zero, start = self._layout.zero, self._k.index(0)
        lowest, spacing = {4: (6.5, 0.6), 6: (zero - 3.0, 0.8), 8: (zero - 5.0, 1.0)}[self._layout.bits]
        levels = [(trial * (1 / 4 if zero == 8 else 1 / 2) + n) * spacing + lowest for n in range(_CANDIDATES)]
        self._feed(start)
        return self._round_span(start, [round_to_bfloat16(-self._extreme / x) for x in levels], 1.0)

    def _try_multipliers(self, trial: Float) -> tuple[Float, Float]:
        k, zero = self._k, self._layout.zero
        scale = round_to_bfloat16(-self._extreme / ((trial * 0.5 + 7.3) * MOST_MULTIPLIER))
        total = Variable(k.vector(0.0))
        for block in k.range(self._layout.blocks):
            self._feed(block * BLOCK)
            ideal = self._extreme_of(self._fed, BLOCK) / (scale * -zero)
            lowest = ((abs(ideal) + ROUNDER) - (ROUNDER + 3)).max(1.0).min(MOST_MULTIPLIER + 1 - _CANDIDATES)
            candidates = [(lowest + n).with_sign_of(ideal) for n in range(_CANDIDATES)]
            self._multipliers[block], cost = self._round_span(block * BLOCK, candidates, scale)
            total.value += cost
        return scale, total.value

    def _extreme_of(self, values: _Vectors, count: int) -> Float:
        extreme = Variable(self._k.vector(-LEAST_ABSMAX))
        for column in self._k.range(count):
            extreme.value = (abs(values[column]) > abs(extreme.value)).select(values[column], extreme.value)
        return extreme.value

    def _feed(self, start: Int) -> None:
        """The span's targets, with the errors of the group's earlier spans."""
        k, together = self._k, 8
        for first in k.range(0, self._span, together):
            sums = [Variable(self.targets[start + first + n]) for n in range(together)]
            for earlier in k.range(start):
                error = self._errors[earlier]
                for n, total in enumerate(sums):
                    total.value = error.fma(self._share(earlier, start + first + n), total.value)
            for n, total in enumerate(sums):
                self._fed[first + n] = total.value

    def _round_span(self, start: Int, candidates: list[Float], unit: Float | float) -> tuple[Float, Float]:
        """The best of the steps `candidates`·`unit`, and its cost. Its errors are kept."""
        k, tried = self._k, self._tried
        steps = [candidate * unit for candidate in candidates]
        inverses, relative = [1.0 / step for step in steps], 1.0 / self._extreme  # Squares could overflow.
        costs = [Variable(k.vector(0.0)) for _ in steps]
        for column in k.range(self._span):
            sums = [Variable(self._fed[column]) for _ in steps]
            for earlier in k.range(column):
                share = self._share(start + earlier, start + column)
                for n, total in enumerate(sums):
                    total.value = tried[earlier * _CANDIDATES + n].fma(share, total.value)
            for n, total in enumerate(sums):
                rounded = nearest_level(total.value * inverses[n], self._layout.zero) * steps[n]
                tried[column * _CANDIDATES + n] = self.weights[start + column] - rounded
                miss = (total.value - rounded) * relative
                costs[n].value = (miss * miss).fma(self._costs[start + column], costs[n].value)

        best, least, wins = candidates[0], costs[0].value, []
        for candidate, cost in zip(candidates[1:], costs[1:], strict=True):
            wins.append(cost.value < least)
            best, least = wins[-1].select(candidate, best), least.min(cost.value)
        for column in k.range(self._span):
            error = tried[column * _CANDIDATES]
            for n, has_won in enumerate(wins, 1):
                error = has_won.select(tried[column * _CANDIDATES + n], error)
            self._errors[start + column] = error
        return best, least

    def _share(self, earlier: Int, later: Int) -> Float:
        return self._feedback[later * self._layout.group_depth + earlier]
