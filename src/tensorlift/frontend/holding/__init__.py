"""Gives export another form of the code that it would unroll or fail on.

Each kind of code has a context manager `held(function)`, which lasts while the traced code runs.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from tensorlift.frontend.holding import attention, experts, layers, own_ops, recurrences
from tensorlift.frontend.locations import Op

# Some of what is swapped is global, so one trace at a time may do that.
_SWAPPING = threading.RLock()


@contextmanager
def holding(function: Op) -> Iterator[None]:
    with _SWAPPING, ExitStack() as stack:
        for kind in attention, experts, layers, own_ops, recurrences:
            stack.enter_context(kind.held(function))
        yield
