"""An exact draw from a filtered softmax, at less than the cost of computing that softmax.

Exponentiating the whole vocabulary would be most of the work. So only the head, the tokens near the largest logit,
is weighed. The tail is weighed only when an upper bound on its mass leaves the answer open.
"""

import math

import numpy as np

from tensorlift.decoding.filters import top_k_indices, top_p_indices

# A tail token is less than exp(-18) times as likely as the best, so 50,000 of them hold under 0.1% of the mass.
_HEAD_DEPTH = 18.0
# A cumulative sum is serial and a plain sum is vectorised, so a draw picks a block first and then a token in it.
_BLOCK = 256
_SMALLEST, _LARGEST = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class Distribution:
    """softmax(logits / temperature), held as weights scaled so that the largest is 1."""

    def __init__(self, logits: np.ndarray, largest: float, temperature: float) -> None:
        self._logits = logits
        self._largest = largest
        self._scale = min(max(1 / temperature, _SMALLEST), _LARGEST)  # clamped, since 0 * inf is NaN
        self._tail_bound = len(logits) * math.exp(-_HEAD_DEPTH)

    def draw(self, uniforms: list[float], *, top_k: int, top_p: float, min_p: float) -> int:
        """The token chosen by three independent numbers in [0, 1), after the filters in the order given."""
        if 0 < top_k < len(self._logits):
            ids = top_k_indices(self._logits, top_k)
            weights = self._weights(self._logits[ids])
            if top_p < 1:
                kept = top_p_indices(weights, _total(weights), top_p)
                ids, weights = ids[kept], weights[kept]
        elif top_p < 1:
            ids, weights = self._nucleus(top_p)
        elif min_p > 0:
            ids, weights = self._select(self._within(1 - math.log(min_p)))  # with a margin: the test below decides
        else:
            return self._draw_unfiltered(uniforms)
        if min_p > 0:
            weights[weights < min_p] = 0
        return int(ids[_draw_index(weights, uniforms)])

    def _nucleus(self, p: float) -> tuple[np.ndarray, np.ndarray]:
        if head := self._small_head():
            ids, weights = head
            total = _total(weights)
            kept = top_p_indices(weights, total, p)
            if _total(weights[kept]) >= p * (total + self._tail_bound):  # enough, however heavy the tail is
                return ids[kept], weights[kept]
        weights = self._weights(self._logits)
        kept = top_p_indices(weights, _total(weights), p)
        return kept, weights[kept]

    def _draw_unfiltered(self, uniforms: list[float]) -> int:
        if not (small_head := self._small_head()):
            return _draw_index(self._weights(self._logits), uniforms)
        ids, head = small_head
        head_total = _total(head)
        total_bound = head_total + self._tail_bound
        if uniforms[2] * total_bound < head_total:
            return int(ids[_draw_index(head, uniforms)])
        # That gave a head token weight / total_bound where it is owed weight / total. This pays the difference.
        owed = self._weights(self._logits)
        owed[ids] = 0
        owed[ids] = head * (max(self._tail_bound - _total(owed), 0) / total_bound)
        return _draw_index(owed, uniforms)

    def _small_head(self) -> tuple[np.ndarray, np.ndarray] | None:
        """The head's ids and weights, unless gathering them would cost more than weighing every token."""
        mask = self._within(_HEAD_DEPTH)
        return self._select(mask) if np.count_nonzero(mask) <= len(mask) // 10 else None

    def _within(self, depth: float) -> np.ndarray:
        """Which tokens weigh at least exp(-depth)."""
        return self._logits >= self._largest - depth / self._scale

    def _select(self, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (ids,) = mask.nonzero()
        return ids, self._weights(self._logits.take(ids))

    def _weights(self, logits: np.ndarray) -> np.ndarray:
        weights = logits - self._largest
        weights *= self._scale
        return np.exp(weights, out=weights)


def _total(weights: np.ndarray) -> float:
    return float(weights.sum())


def _draw_index(weights: np.ndarray, uniforms: list[float]) -> int:
    block_sums = np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK))
    start = _BLOCK * _invert_cdf(block_sums, uniforms[0])
    return start + _invert_cdf(weights[start : start + _BLOCK], uniforms[1])


def _invert_cdf(weights: np.ndarray, uniform: float) -> int:
    cumulative = weights.cumsum(dtype=np.float64)
    return int(cumulative.searchsorted(uniform * cumulative[-1], side="right"))
