"""Constants with a token axis. They grow with the context, so they are computed and stored in blocks of positions."""

from collections.abc import Callable, Iterator

import numpy as np

# Gives a constant's value with its token axis cut down to these positions.
ReadPositions = Callable[[np.ndarray], np.ndarray]

_BLOCK_VALUES = 1 << 18


class Table:
    """[context, the row that each position sees]. Slicing it computes those rows."""

    def __init__(self, read: ReadPositions, token_axis: int, context: int) -> None:
        self._read, self._axis, self._context = read, token_axis, context
        first = self[:1]
        self.shape, self.dtype = (context, first.shape[1]), first.dtype

    def __len__(self) -> int:
        return self._context

    def __getitem__(self, rows: slice) -> np.ndarray:
        positions = np.arange(*rows.indices(self._context))
        values = self._read(positions)
        by_position = values.reshape(*values.shape[: self._axis], len(positions), -1)
        return np.moveaxis(by_position, self._axis, 0).reshape(len(positions), -1)

    def same_as(self, other: "Table") -> bool:
        if (self.shape, self.dtype) != (other.shape, other.dtype):
            return False
        return all(self[rows].tobytes() == other[rows].tobytes() for rows in self._blocks())

    def _blocks(self) -> Iterator[slice]:
        """The first is short, since tables that differ mostly do so at once."""
        size = max(1, _BLOCK_VALUES // max(1, self.shape[1]))
        yield slice(8)
        yield from (slice(start, start + size) for start in range(8, self._context, size))
