"""Guards for the memory that a kernel finds by itself: each piece of its scratch memory, and each constant table."""

import sys
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.values import SIZES
from tests.backends.guards.fence import address_of

# Where each piece of the module that is running lies, or zero for its usual place.
_addresses = np.zeros(1024, np.int64)
_scratch, _table = Kernel.scratch, Kernel.table


class Pieces:
    """Those of one module. The same machine code runs with them between guards, and as usual."""

    def __init__(self):
        self._pieces = []

    @contextmanager
    def movable(self):
        """Kernels that are emitted meanwhile look up the address of each piece."""

        def scratch(k, dtype, count):
            return self._add(_scratch(k, dtype, count), "the scratch memory", count * SIZES[dtype], None)

        def table(k, values):
            return self._add(_table(k, values), "the table", 4 * len(values), np.array(values, np.int32))

        with patch.object(Kernel, "scratch", scratch), patch.object(Kernel, "table", table):
            yield

    def _add(self, usual, kind, size, contents):
        caller = sys._getframe(2)
        self._pieces.append((f"{kind} of {caller.f_code.co_qualname}, line {caller.f_lineno}", size, contents))
        moved = usual.k.index(address_of(_addresses)).as_pointer("int64")[len(self._pieces) - 1]
        return moved.differs(0).select(moved.as_pointer(usual.dtype), usual)

    @contextmanager
    def moved_into(self, fence):
        _addresses[: len(self._pieces)] = [
            fence.place(name, size) if contents is None else fence.array(name, contents)
            for name, size, contents in self._pieces
        ]
        try:
            yield
        finally:
            _addresses[:] = 0
