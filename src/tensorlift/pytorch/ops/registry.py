"""Registers ops with torch.library.

An op is two functions of its arguments. `allocate` checks them and returns empty results, and so is the fake kernel
too. `fill` takes those results first, and launches the kernel.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from tensorlift.errors import TensorliftError
from tensorlift.pytorch.ops.memory import prepare_memory

_LIBRARY = torch.library.Library("tensorlift", "FRAGMENT")

Gradients = list[torch.Tensor | None]


def define(schema: str, allocate: Callable[..., Any], fill: Callable[..., None]) -> Any:
    def run(*arguments: Any) -> Any:
        results = allocate(*arguments)
        prepare_memory(*(results if isinstance(results, tuple) else [results]))
        fill(results, *arguments)
        return results

    return _register(schema, allocate, run)


def define_composite(schema: str, compute: Callable[..., Any]) -> Any:
    """An op that only calls others, whose fake kernels and gradients it then has."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _LIBRARY.impl(name, compute, "CompositeImplicitAutograd")
    return getattr(torch.ops.tensorlift, name).default


def define_backward(schema: str, allocate: Callable[..., Gradients], fill: Callable[..., None]) -> Any:
    """The last argument says which gradients are wanted. The op returns those first, and this function all places.

    PyTorch can batch an op that returns a tuple, but not a list. Empty tensors fill such a tuple.
    """
    places = len(torch._C.parse_schema(schema).returns)

    def results(gradients: Gradients, first: torch.Tensor) -> Sequence[torch.Tensor]:
        present = [x for x in gradients if x is not None]
        return present if places == 1 else (*present, *(first.new_empty(0) for _ in range(places - len(present))))

    def run(*arguments: Any) -> Sequence[torch.Tensor]:
        gradients = allocate(*arguments)
        if any(arguments[-1]):
            prepare_memory(*gradients)
            fill(gradients, *arguments[:-1])
        return results(gradients, arguments[0])

    def refuse(context: Any, *gradients: Any) -> NoReturn:
        raise TensorliftError(f"{op.name().removesuffix('_backward')} has no double backward")

    def spread(*arguments: Any) -> Gradients:
        computed = iter(op(*arguments))
        return [next(computed) if wanted else None for wanted in arguments[-1]]

    op = _register(schema, lambda *arguments: results(allocate(*arguments), arguments[0]), run)
    torch.library.register_autograd(op, refuse, lib=_LIBRARY)
    return spread


def differentiate(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """`save` takes the context, the op's results and its arguments. `backward` may omit trailing Nones."""

    def setup(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        save(ctx, output, *inputs)

    def padded(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        found = backward(ctx, *gradients)
        return *found, *[None] * (len(ctx.needs_input_grad) - len(found))

    torch.library.register_autograd(op, padded, setup_context=setup, lib=_LIBRARY)


def _register(schema: str, fake: Callable[..., Any], run: Callable[..., Any]) -> Any:
    name = _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    # For every device, so that the checks can name a tensor that is on the wrong one.
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"tensorlift::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.tensorlift, name).default
