"""The base of every expected failure."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

# With these, a stranger's text could move a terminal's cursor, or set its window's title or the clipboard.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class TensorliftError(Exception):
    """A failure whose message names its cause, and so needs no traceback."""


class BadValueError(TensorliftError, ValueError):
    """An argument outside what its function accepts."""


class BadOptionError(BadValueError):
    """A bad value of one option. The server gives the option the name that it has in the request."""

    def __init__(self, option: str, problem: str) -> None:
        super().__init__(option, problem)
        self.option, self.problem = option, problem

    def __str__(self) -> str:
        return f"{self.option} {self.problem}"


class BadInputError(BadValueError):
    """A fault in the input at one place of a list."""

    def __init__(self, name: str, place: int, problem: str) -> None:
        super().__init__(name, place, problem)
        self.name, self.place, self.problem = name, place, problem

    def __str__(self) -> str:
        return f"{self.name}[{self.place}] {self.problem}"


class PromptTooLongError(BadValueError):
    """A prompt of more tokens than there is room for."""


class BadTypeError(TensorliftError, TypeError):
    """An argument of a type that its function does not take."""


class TruncationWarning(UserWarning):
    """`cut` of a call's `total` texts were longer than an encoder's `context`."""

    def __init__(self, cut: int, total: int, context: int) -> None:
        super().__init__(cut, total, context)
        self.cut, self.total, self.context = cut, total, context

    def __str__(self) -> str:
        were = "was" if self.cut == 1 else "were"
        return f"{self.cut:,} of {self.total:,} texts {were} cut to the model's context of {self.context:,} tokens."


@contextmanager
def reporting(failure: str, *causes: type[Exception], kind: type[TensorliftError] = TensorliftError) -> Iterator[None]:
    """Raises any of the `causes` again as one of ours, worded `failure: cause`."""
    try:
        yield
    except causes as error:
        raise kind(f"{failure}: {error}") from error
