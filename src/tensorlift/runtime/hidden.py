"""Hidden states that passes leave for a prediction head."""

import numpy as np

from tensorlift.backends.image import MAX_HIDDEN_ROWS


class HiddenStates:
    """A run of one sequence's latest, by position. Passes compute none before `first`."""

    def __init__(self, length: int, reach: int) -> None:
        """They begin so far before the end of a text of this length."""
        self._reach = reach
        self.restart(length)

    @property
    def end(self) -> int:
        return self.first + len(self._rows)

    def restart(self, length: int) -> None:
        self.first = max(length - self._reach, 0)
        self._rows: list[np.ndarray] = []

    def put(self, position: int, rows: np.ndarray) -> None:
        """They replace any from this position on. After a gap, as a reused prefix leaves, they replace all."""
        self._drop_before(position if position > self.end else position + len(rows) - MAX_HIDDEN_ROWS)
        self._rows[position - self.first :] = rows

    def take(self, end: int) -> np.ndarray:
        """Those from `first` up to a later position, which then is the first."""
        rows = np.array(self._rows[: end - self.first])
        self._drop_before(end)
        return rows

    def _drop_before(self, position: int) -> None:
        if position > self.first:
            del self._rows[: position - self.first]
            self.first = position
