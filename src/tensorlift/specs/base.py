"""The values that every spec is made of."""

import math
from collections.abc import Callable, Iterable
from typing import ClassVar, Self

import msgspec

from tensorlift.errors import BadValueError


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An object in a Program's JSON. A field from a later release may change what it computes, and is refused."""


class Symbol(msgspec.Struct, frozen=True, array_like=True):
    """Names a tensor. The Program holds its shape and type."""

    name: str

    def __str__(self) -> str:
        return self.name


class Epsilon(msgspec.Struct, frozen=True, array_like=True):
    """A finite float, zero or more, compared exactly."""

    value: float

    def __post_init__(self) -> None:
        if not 0 <= self.value < math.inf:
            raise BadValueError(f"an epsilon is finite and zero or more, not {self.value}")

    def __float__(self) -> float:
        return float(self.value)


class Tokens(Record, frozen=True, omit_defaults=True):
    """The size `times`·T + `plus`, where T is the number of tokens in a pass."""

    times: int = 1
    plus: int = 0

    def __str__(self) -> str:
        return f"{self.times if self.times != 1 else ''}T{f'{self.plus:+}' if self.plus else ''}"


Size = int | Tokens
Shape = tuple[Size, ...]


def size_at(size: Size, tokens: int) -> int:
    return size.times * tokens + size.plus if isinstance(size, Tokens) else size


def shape_at(shape: Shape, tokens: int) -> tuple[int, ...]:
    return tuple(size_at(size, tokens) for size in shape)


def token_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, Tokens)]


def product(sizes: Iterable[Size]) -> Size:
    """The product of sizes, of which at most one may depend on the token count."""
    sizes = tuple(sizes)
    fixed = math.prod(size for size in sizes if isinstance(size, int))
    match [size for size in sizes if isinstance(size, Tokens)]:
        case []:
            return fixed
        case [tokens]:
            return Tokens(tokens.times * fixed, tokens.plus * fixed)
    raise BadValueError("the size grows with the square of the token count")


class Spec(Record, frozen=True, tag_field="spec", tag=lambda name: name.removesuffix("Spec")):
    """One typed computation. Tensors are row-major in the shapes that the Program gives them."""

    output_fields: ClassVar[tuple[str, ...]] = ("y",)

    @property
    def title(self) -> str:
        return type(self).__name__.removesuffix("Spec")

    @property
    def outputs(self) -> tuple[Symbol, ...]:
        return tuple(getattr(self, field) for field in self.output_fields)

    @property
    def output(self) -> Symbol:
        (only,) = self.outputs
        return only

    @property
    def inputs(self) -> tuple[Symbol, ...]:
        fields = (getattr(self, field) for field in self.__struct_fields__ if field not in self.output_fields)
        values = (value for field in fields for value in (field if isinstance(field, tuple) else (field,)))
        return tuple(value for value in values if isinstance(value, Symbol))

    def renamed(self, rename: Callable[[Symbol], Symbol]) -> Self:
        def visit(value: object) -> object:
            if isinstance(value, tuple):
                return tuple(map(visit, value))
            return rename(value) if isinstance(value, Symbol) else value

        return type(self)(*map(visit, msgspec.structs.astuple(self)))
