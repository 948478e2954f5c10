"""Keeps Python's cycle collector out of work that makes millions of long-lived objects."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Importing torch and tracing spend a fifth of their time in collections that free next to nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            if not gc.get_freeze_count():
                # This moves the new objects to the oldest generation without scanning them.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
