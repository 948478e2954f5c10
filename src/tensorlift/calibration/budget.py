"""Spends a mean number of bits per weight where they lower the divergence most."""

import heapq
import math
from collections.abc import Mapping
from typing import NamedTuple

from tensorlift.errors import BadValueError
from tensorlift.weights.store import Forms, Stack

CHOICES = (4, 6, 8)
# Just under what llama.cpp's IQ4_XS spends, on most matrices and on the head.
_INT4_BITS, _INT4_HEAD_BITS = 4.24, 6.5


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
        self._least, most = (sum(costs[n] for costs in self._costs.values()) for n in (CHOICES[0], CHOICES[-1]))
        if bits is None:
            usual = sum(x.weights * (_INT4_HEAD_BITS if x.is_head else _INT4_BITS) for x in sizes.values())
            self._total = usual if weights == "int4" else most
            return
        lowest, highest = (math.ceil(100 * total / count) / 100 for total in (self._least, most))
        if not lowest <= bits <= highest:
            raise BadValueError(
                f"bits must be from {lowest:g} to {highest:g} for this model, not {bits:g}. "
                "Those are 4-bit and 8-bit codes throughout, with their scales"
            )
        self._total = bits * count

    def spend(self, effects: Mapping[Stack, float]) -> dict[Stack, int]:
        """Greedily, by the gain for each bit. A stack adds its effect times 4^−bits to the divergence."""
        stacks, left = list(self._costs), self._total - self._least
        chosen = dict.fromkeys(stacks, CHOICES[0])
        offers: list[tuple[float, int, int, int]] = []

        def offer(number: int) -> None:
            now, costs = chosen[stacks[number]], self._costs[stacks[number]]
            if wider := next((bits for bits in CHOICES if bits > now), None):
                gain, price = effects[stacks[number]] * (4.0**-now - 4.0**-wider), costs[wider] - costs[now]
                heapq.heappush(offers, (-gain / price, number, wider, price))

        for number in range(len(stacks)):
            offer(number)
        while offers:
            _, number, bits, price = heapq.heappop(offers)
            if price <= left:
                chosen[stacks[number]], left = bits, left - price
                offer(number)
        return chosen
