"""Guards for kernels outside any model, such as the quantiser's."""

from unittest.mock import patch

import numpy as np
from numpy.lib.array_utils import byte_bounds

from tensorlift.backends.cpu import quantiser
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.team import NativeCall
from tests.backends.guards.fence import SIDES, Fence, view
from tests.backends.guards.pieces import Pieces


class GuardedStandalone(Standalone):
    """Each call first runs on guarded copies of its arrays, and must leave the same bytes in them."""

    def __init__(self, target, threads, emit, is_pointer):
        self._name, self._pieces = emit.__qualname__.removesuffix(".emit"), Pieces()
        with self._pieces.movable():
            super().__init__(target, threads, emit, is_pointer)

    def __call__(self, *arguments):
        spans = {n: byte_bounds(x) for n, x in enumerate(arguments) if isinstance(x, np.ndarray)}
        results = [self._run_guarded(Fence(side), list(arguments), spans) for side in SIDES]
        super().__call__(*arguments)
        assert results[0] == results[1] == [view(low, high - low, np.uint8).tobytes() for low, high in spans.values()]

    def _run_guarded(self, fence, slots, spans):
        for n, (low, high) in spans.items():
            slots[n] = fence.copy(f"argument {n}", low, high - low)
        with self._pieces.moved_into(fence):
            function = NativeCall(*self._calls[0].tolist()).function
            fence.run(self._name, function, fence.integers("the arguments", slots), self._team.threads)
        return [view(slots[n], high - low, np.uint8).tobytes() for n, (low, high) in spans.items()]


def guarded_quantiser():
    return patch.object(quantiser, "Standalone", GuardedStandalone)
