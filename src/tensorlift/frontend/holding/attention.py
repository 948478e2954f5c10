"""Attention that export cannot follow."""

from collections.abc import Iterator
from contextlib import contextmanager

from tensorlift.frontend.locations import Op


@contextmanager
def held(function: Op) -> Iterator[None]:
    yield
