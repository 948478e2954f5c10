"""A kernel's arguments, by the names of its parameters. Native code reads them from a table of int64 slots."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_args, get_type_hints

T = TypeVar("T")
U = TypeVar("U")

# None marks an optional argument as absent, and takes no slot.
Named = Mapping[str, T | tuple[T, ...] | None]


def mapped(arguments: Named[T], convert: Callable[[T], U]) -> Named[U]:
    """Converts each value, in the order of the slots."""

    def each(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(convert, value))
        return None if value is None else convert(value)

    return {name: each(value) for name, value in arguments.items()}


def flattened(arguments: Named[T]) -> list[T]:
    values: list[T] = []
    mapped(arguments, values.append)
    return values


def check_types(emit: Callable[..., None], types: Named[type]) -> None:
    """An address that was taken for a size, or a size for an address, would only show in native code."""
    for name, declared in get_type_hints(emit).items():
        if name in types:
            given = types[name]
            for kind in given if isinstance(given, tuple) else [given or type(None)]:
                if kind not in (declared, *get_args(declared)):
                    raise TypeError(f"{emit.__qualname__} takes {declared} as `{name}`, not {kind.__name__}")
