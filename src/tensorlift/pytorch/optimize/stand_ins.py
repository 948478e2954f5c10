"""Copies of a module with weights of their own, to trace and to probe without touching the user's."""

from collections import deque
from collections.abc import Callable, Hashable
from copy import copy
from typing import Any

import torch
from torch import fx, nn

PLAIN = bool | int | float | str | tuple | None
CONTAINERS = list | dict | set | deque
_MODULE_STATE = frozenset(vars(nn.Module()))


def attributes(module: nn.Module) -> dict[str, object]:
    return {name: value for name, value in vars(module).items() if name not in _MODULE_STATE}


def is_projection(module: nn.Module) -> bool:
    """A linear layer, or an adapter around one. A rewrite calls it, so what it computes does not matter."""
    return all(isinstance(getattr(module, name, None), int) for name in ("in_features", "out_features"))


def stand_in(module: Any, projection: Callable[[int, int], nn.Module]) -> nn.Module:
    if is_projection(module):
        return projection(module.in_features, module.out_features)
    double = object.__new__(type(module))
    copies = {name: copy(x) if isinstance(x, CONTAINERS) else x for name, x in attributes(module).items()}
    vars(double).update(vars(nn.Module()) | copies)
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


def structure(module: nn.Module) -> Hashable:
    """Equal for modules that differ only in the values of their weights."""
    if is_projection(module):
        return module.in_features, module.out_features
    settings = [(name, repr(x) if isinstance(x, PLAIN) else id(x)) for name, x in attributes(module).items()]
    weights = [(name, x.shape) for name, x in module.named_parameters(recurse=False)]
    return (
        type(module),
        "forward" in vars(module),
        *settings,
        *weights,
        *((name, structure(x)) for name, x in module.named_children()),
    )


def symbolic_graph(module: nn.Module) -> fx.Graph | None:
    """None if a shape, a type or a value could choose another path through the code."""
    try:
        return _Tracer().trace(module)
    except Exception:  # A proxy in place of a tensor can fail in any way.
        return None


class _Tracer(fx.Tracer):
    """Looks into every module but the projections, even one that the code makes as it runs."""

    def call_module(
        self, m: nn.Module, forward: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        return super().call_module(m, forward, args, kwargs) if is_projection(m) else forward(*args, **kwargs)
