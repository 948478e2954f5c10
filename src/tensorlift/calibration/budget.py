"""Spends a mean number of bits per weight where they lower the divergence most."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tensorlift.arithmetic import ceil_div
from tensorlift.errors import BadValueError
from tensorlift.weights.store import Forms, Stack

CHOICES = (4, 6, 8)
# Just under what llama.cpp's IQ4_XS spends, on most matrices and on the head.
_INT4_BITS, _INT4_HEAD_BITS = 4.24, 6.5
# What is left beside 4-bit codes is counted in so many parts.
_UNITS = 1 << 15


class Size(NamedTuple):
    """Of a stack."""

    matrices: int  # each expert's counted
    outputs: int
    depth: int
    is_head: bool = False

    @property
    def weights(self) -> int:
        return self.matrices * self.outputs * self.depth

    def stored_bits(self, forms: Forms, bits: int) -> int:
        """With the scales, factors and padding."""
        panels = forms.quantised_panels(bits, self.depth)
        return 8 * (panels.header_bytes + self.matrices * panels.count(self.outputs) * panels.bytes)


class Budget:
    def __init__(self, sizes: Mapping[Stack, Size], forms: Forms, weights: str, bits: float | None) -> None:
        """It fails at once if the bits cannot be spent."""
        self._costs = {stack: {n: size.stored_bits(forms, n) for n in CHOICES} for stack, size in sizes.items()}
        count = sum(size.weights for size in sizes.values())
        self._least, self._most = (sum(x[n] for x in self._costs.values()) for n in (CHOICES[0], CHOICES[-1]))
        if bits is None:
            usual = sum(x.weights * (_INT4_HEAD_BITS if x.is_head else _INT4_BITS) for x in sizes.values())
            self._total = usual if weights == "int4" else self._most
            return
        lowest, highest = (math.ceil(100 * total / count) / 100 for total in (self._least, self._most))
        if not lowest <= bits <= highest:
            raise BadValueError(
                f"bits must be from {lowest:g} to {highest:g} for this model, not {bits:g}. "
                "Those are 4-bit and 8-bit codes throughout, with their scales"
            )
        self._total = bits * count

    def spend(self, effects: Mapping[Stack, float]) -> dict[Stack, int]:
        """A stack adds its effect times 4^−bits to the divergence.

        It is a knapsack, solved by dynamic programming. A greedy choice would leave no room for a large head.
        """
        if self._total >= self._most:
            return dict.fromkeys(self._costs, CHOICES[-1])
        spare = max(int(self._total) - self._least, 0)
        unit = max(ceil_div(spare, _UNITS), 1)
        prices = {
            stack: [ceil_div(costs[bits] - costs[CHOICES[0]], unit) for bits in CHOICES]
            for stack, costs in self._costs.items()
        }
        # For each number of units: the least divergence of the stacks so far, and each one's choice on the way to it.
        least, best = np.zeros(spare // unit + 1), {}
        for stack in prices:
            tried = np.full((len(CHOICES), len(least)), np.inf)
            for totals, bits, price in zip(tried, CHOICES, prices[stack], strict=True):
                totals[price:] = least[: max(len(least) - price, 0)] + effects[stack] * 4.0**-bits
            least, best[stack] = tried.min(0), tried.argmin(0).astype(np.int8)
        chosen, left = {}, len(least) - 1
        for stack in reversed(prices):
            choice = best[stack][left]
            chosen[stack], left = CHOICES[choice], left - prices[stack][choice]
        return chosen
