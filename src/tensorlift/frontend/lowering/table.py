"""The table of lowerings.

A lowering takes the traced result's description, then the op's arguments with nodes for tensors. An argument that
its signature does not name makes the op unlowerable, so that none is ignored by accident.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from tensorlift.frontend.graph import Node
from tensorlift.specs import Shape, Size, Tokens

LOWERINGS: dict[str, Callable[..., Any]] = {}

Function = TypeVar("Function", bound=Callable[..., Any])


class Result(NamedTuple):
    """For an op with several results, `shape` and `dtype` are the first one's."""

    shape: Shape
    dtype: str


class Complex(NamedTuple):
    real: Node
    imag: Node


class Unlowerable(Exception):
    """Says why this use of a known op has no lowering."""


def lowers(*names: str) -> Callable[[Function], Function]:
    """A name is an ATen op, or `op.overload`, which takes precedence."""

    def register(function: Function) -> Function:
        LOWERINGS.update(dict.fromkeys(names, function))
        return function

    return register


def fixed_size(size: Size) -> int:
    if isinstance(size, Tokens):
        raise Unlowerable("it mixes tokens, or depends on how many there are")
    return size
