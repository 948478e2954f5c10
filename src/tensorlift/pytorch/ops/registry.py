"""Registers ops with torch.library, and turns the positions in PyTorch's protocols into names.

An op is a generator, whose name and signature are its schema. It checks its arguments and yields empty results, which
is all that its fake kernel does. Then it launches the kernel that fills them.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import wraps
from inspect import signature
from itertools import compress
from typing import Any, NoReturn, ParamSpec, TypeVar, get_args

import torch
from torch import Tensor
from torch._ops import OpOverload

from tensorlift.errors import TensorliftError
from tensorlift.pytorch.ops.memory import prepare_memory

P = ParamSpec("P")
T = TypeVar("T")

Tensors = dict[str, Tensor]
# By the names of the forward pass's arguments.
Gradients = Mapping[str, Tensor | None]
Wanted = set[str]

_LIBRARY = torch.library.Library("tensorlift", "FRAGMENT")
_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    list[Tensor]: "Tensor[]",
    tuple[Tensor, Tensor]: "(Tensor, Tensor)",
    tuple[Tensor, Tensor, Tensor]: "(Tensor, Tensor, Tensor)",
    bool: "bool",
    int: "int",
    list[int]: "int[]",
    tuple[int, int, int]: "int[3]",
    float: "float",
    float | None: "float?",
    torch.dtype: "ScalarType",
}


def define(op: Callable[P, Iterator[T]]) -> Callable[P, T]:
    (results,) = get_args(signature(op).return_annotation)
    return _register(_schema(op, _TYPES, _TYPES[results]), op)


def define_composite(op: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """A plain function that only calls other ops, whose fake kernels and gradients it then has."""
    return _implement(_schema(op, _TYPES, "Tensor"), op, "CompositeImplicitAutograd")


def define_backward(
    *names: str, batchable: bool = False
) -> Callable[[Callable[..., Iterator[Gradients]]], Callable[..., Tensors]]:
    """The op's last parameter says which of these gradients are `wanted`. It is called by keyword, and returns those.

    PyTorch can batch an op that returns a tuple, but not a list. Empty tensors fill such a tuple.
    """

    def register(op: Callable[..., Iterator[Gradients]]) -> Callable[..., Tensors]:
        def by_position(dy: Tensor, *arguments: Any) -> Iterator[Sequence[Tensor | None]]:
            *saved, flags = arguments
            wanted = list(compress(names, flags))
            steps = op(dy, *saved, set(wanted))
            found = list(map(next(steps).get, wanted))
            yield (*found, *(dy.new_empty(0) for _ in names[len(found) :])) if batchable else found
            if wanted:
                next(steps, None)

        @wraps(op)
        def by_name(wanted: Collection[str], **arguments: object) -> Tensors:
            flags = [name in wanted for name in names]
            return dict(zip(compress(names, flags), registered(**arguments, wanted=flags), strict=False))

        def refuse(ctx: object, *gradients: Tensor) -> NoReturn:
            raise TensorliftError(f"{registered.name().removesuffix('_backward')} has no double backward")

        results = f"({', '.join(['Tensor'] * len(names))})" if batchable else "Tensor[]"
        registered = _register(_schema(op, _TYPES | {Wanted: f"bool[{len(names)}]"}, results), by_position)
        torch.library.register_autograd(registered, refuse, lib=_LIBRARY)
        return by_name

    return register


def differentiate(
    op: Callable[..., object],
    backward: Callable[..., Gradients],
    results: Sequence[str] = ("y",),
    *,
    only_for: Mapping[str, Iterable[str]] = {},
    derive: Callable[..., Mapping[str, object]] | None = None,
    constant: Sequence[str] = (),
    makes_zeros: bool = True,
) -> None:
    """`backward` and `derive` are given what their parameters name: arguments of the op, its `results`, or `wanted`.

    `backward` may also name what `derive` returned in the forward pass, and a result's gradient, such as dy for y.
    A tensor in `only_for` is saved only if one of those gradients is wanted. The `constant` results have no gradient,
    and an unused one has zeros or None.
    """
    assert isinstance(op, OpOverload)
    arguments = [x.name for x in op._schema.arguments]
    names, derived_from = [*arguments, *results], list(signature(derive).parameters) if derive else []
    types = {name: x.annotation for name, x in signature(backward).parameters.items()}
    incoming = [f"d{name}" for name in results]
    tensors = [name for name in types if name not in incoming and types[name] in (Tensor, Tensor | None)]
    options = [name for name in types if name not in incoming + tensors]

    def save(ctx: Any, inputs: Sequence[object], output: Tensor | Sequence[Tensor]) -> None:
        known = dict(zip(names, (*inputs, output) if isinstance(output, Tensor) else (*inputs, *output), strict=True))
        known["wanted"] = wanted = set(compress(arguments, ctx.needs_input_grad))
        if derive:
            known.update(derive(**{name: known[name] for name in derived_from}))
        for name, gradients in only_for.items():
            if wanted.isdisjoint(gradients):
                known[name] = None
        for name in constant:
            ctx.mark_non_differentiable(known[name])
        ctx.set_materialize_grads(makes_zeros)
        ctx.save_for_backward(*map(known.get, tensors))
        ctx.options = {name: known[name] for name in options}

    def by_position(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        given = {name: x for name, x in zip(incoming, gradients, strict=True) if name in types}
        given.update(zip(tensors, ctx.saved_tensors, strict=True))
        return tuple(map(backward(**given, **ctx.options).get, arguments))

    torch.library.register_autograd(op, by_position, setup_context=save, lib=_LIBRARY)


def _schema(op: Callable[..., object], types: Mapping[object, str], results: str) -> str:
    arguments = ", ".join(f"{types[x.annotation]} {name}" for name, x in signature(op).parameters.items())
    return f"{op.__name__.lstrip('_')}({arguments}) -> {results}"


def _register(schema: str, op: Callable[..., Iterator[Any]]) -> OpOverload:
    def run(*arguments: object) -> object:
        steps = op(*arguments)
        results = next(steps)
        prepare_memory(*([results] if isinstance(results, Tensor) else results))
        next(steps, None)
        return results

    # For every device, so that the checks can name a tensor that is on the wrong one.
    registered = _implement(schema, run, "CompositeExplicitAutograd")
    torch.library.register_fake(registered, lambda *arguments: next(op(*arguments)), lib=_LIBRARY)
    return registered


def _implement(schema: str, function: Callable[..., object], key: str) -> OpOverload:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, function, key)
    return getattr(torch.ops.tensorlift, name).default
