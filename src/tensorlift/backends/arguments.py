"""A kernel's arguments, by the names of its parameters."""

from collections.abc import Callable, Mapping
from typing import TypeAlias, TypeVar

T = TypeVar("T")
U = TypeVar("U")

# A parameter takes one value, or a value for each of a formula's operands. None marks an optional one as absent.
Given: TypeAlias = T | dict[str, T] | None
Named = Mapping[str, Given[T]]


def mapped(arguments: Named[T], convert: Callable[[T], U]) -> Named[U]:
    def each(value: Given[T]) -> Given[U]:
        if isinstance(value, dict):
            return {name: convert(x) for name, x in value.items()}
        return None if value is None else convert(value)

    return {name: each(value) for name, value in arguments.items()}


def flattened(arguments: Named[T]) -> list[T]:
    """In the order in which `mapped` visits them, which is that of the slots that native code reads."""
    values: list[T] = []
    mapped(arguments, values.append)
    return values
