"""Where a step's operands lie: in the plan's buffers, in the weights, or in scratch memory that one step uses."""

import numpy as np

from tensorlift.backends.gpu.layout import RowStore
from tensorlift.backends.image import Argument
from tensorlift.plan import Plan
from tensorlift.plan.steps import Buffer, View

# Twice the CPU's, so that an expert gets enough rows to fill a tile.
MAX_ROWS = 1024
_ALIGNMENT = 256


class Arena:
    def __init__(self, plan: Plan, store: RowStore) -> None:
        self._plan, self._store = plan, store
        self.bytes = self._buffer_bytes = self._used = 4 * MAX_ROWS * plan.schedule.width

    def start_step(self) -> None:
        self._used = self._buffer_bytes

    def scratch(self, size: int) -> Argument:
        start = self._used
        self._used += -(-size // _ALIGNMENT) * _ALIGNMENT
        self.bytes = max(self.bytes, self._used)
        return Argument("arena", start)

    def address(self, buffer: Buffer, column: int = 0) -> Argument:
        if buffer is self._plan.logits:
            return Argument("logits")
        return Argument("arena", 4 * (MAX_ROWS * self._plan.schedule.offsets[buffer] + column))

    def start(self, view: View) -> Argument:
        """Of a view's first element. A shared view is stored contiguously."""
        if view.is_shared:
            return Argument("weights", self._store.vector(view.shared_values))
        return self.address(view.buffer, int(view.columns.flat[0]))

    def table(self, columns: np.ndarray) -> Argument:
        return Argument("weights", self._store.write([np.ascontiguousarray(columns, np.int32)]))
