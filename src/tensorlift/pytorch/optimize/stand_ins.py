"""Copies of a module with weights of their own, to trace and to probe without touching the user's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

_MODULE_STATE = frozenset(vars(nn.Module()))


def attributes(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _MODULE_STATE}


def is_projection(module: nn.Module) -> bool:
    """A linear layer, or an adapter around one. A recipe calls it, so what it computes does not matter."""
    return all(isinstance(getattr(module, name, None), int) for name in ("in_features", "out_features"))


def stand_in(module: Any, projection: Callable[[int, int], nn.Module]) -> nn.Module:
    if is_projection(module):
        return projection(module.in_features, module.out_features)
    double = object.__new__(type(module))
    vars(double).update(vars(nn.Module()) | attributes(module))
    for name, weight in module._parameters.items():
        double.register_parameter(name, None if weight is None else nn.Parameter(torch.randn(weight.shape).float()))
    for name, child in module._modules.items():
        double.add_module(name, None if child is None else stand_in(child, projection))
    return double


def unfilled_linear(inputs: int, outputs: int) -> nn.Module:
    return nn.utils.skip_init(nn.Linear, inputs, outputs, bias=False, dtype=torch.float32)


def thin_linear(inputs: int, outputs: int) -> nn.Module:
    """As good for a probe as a full matrix, and far smaller."""
    return nn.Sequential(nn.Linear(inputs, 4, dtype=torch.float32), nn.Linear(4, outputs, dtype=torch.float32))
