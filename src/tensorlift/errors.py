"""The base of every expected failure."""


class TensorliftError(Exception):
    """A failure whose message names its cause, and so needs no traceback."""


class BadValueError(TensorliftError, ValueError):
    """An argument outside what its function accepts."""


class PromptTooLongError(BadValueError):
    """A prompt of more tokens than there is room for."""


class BadTypeError(TensorliftError, TypeError):
    """An argument of a type that its function does not take."""
