"""Discourage tokens that have already been generated."""

import numpy as np


class Penalties:
    """Keeps counts for the distinct tokens seen, so the arithmetic does not scale with the vocabulary."""

    def __init__(self, *, frequency: float, presence: float, repetition: float) -> None:
        self._frequency, self._presence, self._repetition = frequency, presence, repetition
        self._active = (frequency, presence, repetition) != (0, 0, 1)
        self._slots: dict[int, int] = {}
        self._ids = np.empty(0, np.intp)
        self._counts = np.empty(0, np.float32)

    def record(self, token_id: int) -> None:
        if not self._active:
            return
        if token_id not in self._slots:
            self._slots[token_id] = len(self._ids)
            self._ids = np.append(self._ids, token_id)
            self._counts = np.append(self._counts, np.float32(0))
        self._counts[self._slots[token_id]] += 1

    def apply(self, logits: np.ndarray) -> np.ndarray:
        """The penalised logits; the argument is left as it is."""
        if not self._slots:
            return logits
        penalised = logits.copy()
        with np.errstate(all="ignore"):  # Drawing reports a result that is not finite.
            seen = logits[self._ids] - self._frequency * self._counts - self._presence
            penalised[self._ids] = np.where(seen < 0, seen * self._repetition, seen / self._repetition)
        return penalised
