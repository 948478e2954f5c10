"""The table of lowerings.

A lowering takes the op's arguments with nodes for tensors, after the traced result's description if it names an `out`.
An argument that its signature does not name makes the op unlowerable, so that none is ignored by accident.
"""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

import torch

from tensorlift.frontend.graph import Node
from tensorlift.frontend.trace import name_of
from tensorlift.specs import Shape, Size, Tokens

Lowering = Callable[..., object]
LOWERINGS: dict[str, Lowering] = {}

# A size may be an argument of these. Any other op would compute with it.
TAKES_SIZES = frozenset(
    {"view", "reshape", "_unsafe_view", "unflatten", "expand", "broadcast_to", "slice", "narrow", "repeat"}
    | {"split", "split_with_sizes", "tensor_split", "slice_scatter"}
)
_PLACEMENT = frozenset({"device", "layout", "pin_memory", "memory_format", "non_blocking", "copy", "dtype"})
_signature: Callable[[Lowering], inspect.Signature] = cache(inspect.signature)

Function = TypeVar("Function", bound=Lowering)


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


def lowering_of(op: object) -> Lowering:
    name = name_of(op)
    if lowering := LOWERINGS.get(f"{name}.{getattr(op, '_overloadname', '')}", LOWERINGS.get(name)):
        return lowering
    if torch.Tag.nondeterministic_seeded in getattr(op, "tags", ()):
        raise Unlowerable("it is random")
    raise Unlowerable("no idiom or generic kernel covers it")


def call_lowering(lowering: Lowering, out: Result, args: Sequence[object], kwargs: dict[str, object]) -> Any:
    kwargs = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
    signature = _signature(lowering)
    args = (out, *args) if "out" in signature.parameters else args
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise Unlowerable(f"it {error}") from None
    return lowering(*args, **kwargs)


def fixed_size(size: Size) -> int:
    if isinstance(size, Tokens):
        raise Unlowerable("it mixes tokens, or depends on how many there are")
    return size
