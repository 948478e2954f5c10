"""Which kernels exist, and which have run between guards."""

import inspect
import pkgutil
from contextlib import contextmanager
from importlib import import_module

from tests.backends.guards.fence import finished


def members(package, predicate):
    """The public classes or functions that a package's modules define."""
    for found in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        for name, member in inspect.getmembers(import_module(found.name), predicate):
            if member.__module__ == found.name and not name.startswith("_"):
                yield member


@contextmanager
def assert_guarded(names):
    before = finished.copy()
    yield
    missed = set(names) - set(finished - before)
    assert not missed, f"these kernels never ran between guards: {', '.join(sorted(missed))}"
