"""Guards for kernels outside any model, such as the quantiser's."""

from unittest.mock import patch

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensorlift.backends.arguments import flattened
from tensorlift.backends.cpu import quantiser
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.team import NativeCall
from tests.backends.guards.fence import HAS_GUARDS, SIDES, Fence, view
from tests.backends.guards.pieces import Pieces


class GuardedStandalone(Standalone):
    """Each call first runs on guarded copies of its arrays, and must leave the same bytes in them."""

    def __init__(self, target, threads, emit):
        super().__init__(target, threads, emit)
        self._name, self._pieces = emit.__qualname__.removesuffix(".emit"), Pieces()

    def __call__(self, **arguments):
        if not HAS_GUARDS:
            return super().__call__(**arguments)
        with self._pieces.movable():
            self.compile(**arguments)
        spans = {name: byte_bounds(x) for name, x in arguments.items() if isinstance(x, np.ndarray)}
        results = [self._run_guarded(Fence(side), dict(arguments), spans) for side in SIDES]
        super().__call__(**arguments)
        assert results[0] == results[1] == [view(low, high - low, np.uint8).tobytes() for low, high in spans.values()]

    def _run_guarded(self, fence, slots, spans):
        for name, (low, high) in spans.items():
            slots[name] = fence.copy(f"argument {name}", low, high - low)
        with self._pieces.moved_into(fence):
            function = NativeCall(*self._schedule.calls[0].tolist()).function
            fence.run(self._name, function, fence.integers("the arguments", flattened(slots)), self._threads)
        return [view(slots[name], high - low, np.uint8).tobytes() for name, (low, high) in spans.items()]


def guarded_quantiser():
    return patch.object(quantiser, "Standalone", GuardedStandalone)
