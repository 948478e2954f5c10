"""A module's forward as a few calls of ops and of its own projections.

A recipe is plain data, so that the module can still be copied, pickled and traced by Dynamo.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tensorlift.pytorch.notices import leave_to_pytorch
from tensorlift.pytorch.ops import rows
from tensorlift.pytorch.ops.checks import unsupported
from tensorlift.pytorch.optimize.settings import Setting, change_in


class Step(NamedTuple):
    op: str
    member: str | None = None  # the module's weight or projection
    options: tuple[Any, ...] = ()
    operands: tuple[int, ...] = ()  # places among the inputs, and then the earlier steps' results
    location: str = ""


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    inputs: int
    width: int | None  # of the inputs' last axis, if it matters
    ranks: tuple[int, ...]
    result_types: dict[tuple[torch.dtype, ...], torch.dtype]  # by `types_of`; empty if projections decide the types

    @property
    def projects(self) -> bool:
        return any(step.op == "projection" for step in self.steps)


def forward(module: nn.Module, recipe: Recipe, settings: Sequence[Setting], *inputs: Any, **named: Any) -> Any:
    if reason := _obstacle(module, recipe, settings, inputs, named):
        leave_to_pytorch(type(module).__name__, reason)
        return type(module).forward(module, *inputs, **named)
    return follow(module, recipe, inputs)


def types_of(module: nn.Module, recipe: Recipe, inputs: Sequence[Tensor]) -> tuple[torch.dtype, ...]:
    weights = [getattr(module, step.member) for step in recipe.steps if step.op == "rms_norm" and step.member]
    return tuple([x.dtype for x in (*inputs, *weights)])


def follow(module: nn.Module, recipe: Recipe, inputs: Sequence[Tensor]) -> Tensor:
    dtype = recipe.result_types[types_of(module, recipe, inputs)] if recipe.result_types else None
    # An op's result has its operand's type, and must not be rounded more than the module's was.
    values = [x if dtype in (None, x.dtype) else x.float() for x in inputs]
    for step in recipe.steps:
        x, member = values[step.operands[0]], None if step.member is None else getattr(module, step.member)
        if step.op == "projection":
            values.append(member(x))  # type: ignore[misc]
        elif step.op == "slice":
            values.append(x.narrow(-1, *step.options))
        elif step.op == "swiglu":
            up = values[step.operands[1]]
            wider = torch.promote_types(x.dtype, up.dtype)
            values.append(rows.swiglu(x, up) if x.dtype == up.dtype else rows.swiglu(x.to(wider), up.to(wider)))
        elif step.op == "l2norm":
            values.append(rows.l2norm(x, *step.options))
        else:
            values.append(rows.rms_norm(x, member, *step.options))
    return values[-1] if dtype in (None, values[-1].dtype) else values[-1].to(dtype)


def _obstacle(
    module: nn.Module, recipe: Recipe, settings: Sequence[Setting], inputs: Sequence[Any], named: dict[str, Any]
) -> str | None:
    if named or len(inputs) != recipe.inputs or not all(isinstance(x, Tensor) for x in inputs):
        return f"it is not called with {recipe.inputs} positional tensors"
    if kind := unsupported(*inputs):
        return f"it is given {kind}"
    shape = inputs[0].shape
    if len(shape) not in recipe.ranks or recipe.width not in (None, shape[-1]) or inputs[-1].shape != shape:
        return "its inputs have unexpected shapes"
    if recipe.result_types and types_of(module, recipe, inputs) not in recipe.result_types:
        return "its inputs and weight have an unexpected mix of types"
    return change_in(settings)
