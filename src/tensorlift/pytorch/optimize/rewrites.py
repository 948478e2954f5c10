"""A module's forward as a few calls of ops and of its own projections.

A rewrite is plain data, so that the module can still be copied, pickled and traced by Dynamo. Users' pickles name
it and `forward`, as they do whatever else `optimize` leaves in a model, so those keep their names and fields.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tensorlift.pytorch.findings import Finding
from tensorlift.pytorch.notices import leave_to_pytorch
from tensorlift.pytorch.op_calls import OpCall, run_op
from tensorlift.pytorch.ops.checks import unsupported
from tensorlift.pytorch.optimize.settings import Setting, change_in


class Rewrite(NamedTuple):
    calls: dict[str, OpCall[str]]  # in order, by the name of each one's result. Some are a "projection" or a "slice"
    inputs: tuple[str, ...]
    weights: tuple[str, ...]  # the module's own
    findings: tuple[Finding, ...]
    width: int | None  # of the inputs' last axis, if it matters
    ranks: tuple[int, ...] = ()
    result_types: Mapping[tuple[torch.dtype, ...], torch.dtype] = {}  # by `types_of`, unless projections decide them

    @property
    def projects(self) -> bool:
        return any(call.op == "projection" for call in self.calls.values())


def forward(
    module: nn.Module, rewrite: Rewrite, settings: Sequence[Setting], *inputs: Tensor, **named: object
) -> object:
    if reason := _obstacle(module, rewrite, inputs, named) or change_in(settings):
        leave_to_pytorch(type(module).__name__, reason)
        return type(module).forward(module, *inputs, **named)
    return follow(module, rewrite, inputs)


def types_of(module: nn.Module, rewrite: Rewrite, inputs: Sequence[Tensor]) -> tuple[torch.dtype, ...]:
    return tuple([x.dtype for x in inputs] + [getattr(module, name).dtype for name in rewrite.weights])


def follow(module: nn.Module, rewrite: Rewrite, inputs: Sequence[Tensor]) -> Tensor:
    dtype = rewrite.result_types[types_of(module, rewrite, inputs)] if rewrite.result_types else None
    # An op's result has its operand's type, and must not be rounded more than the module's was.
    values = {
        name: x if dtype in (None, x.dtype) else x.float() for name, x in zip(rewrite.inputs, inputs, strict=True)
    }
    for name in rewrite.weights:
        values[name] = getattr(module, name)
    for result, (op, operands, options) in rewrite.calls.items():
        if op == "projection":
            y = getattr(module, options["member"])(values[operands["x"]])
        elif op == "slice":
            y = values[operands["x"]].narrow(-1, options["start"], options["length"])
        else:
            y = run_op(op, {name: values[value] for name, value in operands.items()}, options)
        values[result] = y
    return y if dtype in (None, y.dtype) else y.to(dtype)


def _obstacle(module: nn.Module, rewrite: Rewrite, inputs: Sequence[Tensor], named: dict[str, object]) -> str | None:
    if named or len(inputs) != len(rewrite.inputs) or not all(isinstance(x, Tensor) for x in inputs):
        return f"it is not called with {len(rewrite.inputs)} positional tensors"
    if kind := unsupported(*inputs):
        return f"it is given {kind}"
    shape = inputs[0].shape
    if len(shape) not in rewrite.ranks or rewrite.width not in (None, shape[-1]) or inputs[-1].shape != shape:
        return "its inputs have unexpected shapes"
    if rewrite.result_types and types_of(module, rewrite, inputs) not in rewrite.result_types:
        return "its inputs and weight have an unexpected mix of types"
    return None
