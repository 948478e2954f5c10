"""How long work reports on itself."""

from collections.abc import Callable

# The stage, the work done, and all of that stage's work if it is known.
Progress = Callable[[str, int, int | None], None]


def silent(stage: str, done: int, total: int | None) -> None:
    pass
