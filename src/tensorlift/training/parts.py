"""Says which part of the model each weight is: gate, up, down, router, attention or other. It goes by structure."""

import inspect
import operator
from collections.abc import Iterable, Iterator
from copy import copy
from typing import TypeGuard

from torch import Tensor, fx, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tensorlift.pytorch.linear import is_linear
from tensorlift.pytorch.optimize.experts import CUBES, is_experts
from tensorlift.pytorch.optimize.stand_ins import symbolic_graph

Parts = tuple[str, ...]
_FUSED = ("gate", "up")


def parts_of(model: PreTrainedModel) -> dict[str, Parts]:
    """For each parameter of the text model, by its first name. A matrix may be gate and up at once."""
    decoder = model.get_decoder()
    found: dict[Tensor, Parts] = {}
    stacks = [x for x in decoder.modules() if isinstance(x, nn.ModuleList)]
    for module in dict.fromkeys(module for stack in stacks for module in stack.modules()):
        for weight, parts in _claims(module):
            found.setdefault(weight, parts)
    used = {*decoder.parameters(), *model.get_output_embeddings().parameters()}
    outside = {x for child in model.children() if decoder not in child.modules() for x in child.parameters()}
    return {name: found.get(x, ("other",)) for name, x in model.named_parameters() if x in used or x in outside}


def matrix_of(layer: nn.Linear | Conv1D) -> Tensor:
    """A projection's weight as [outputs, inputs]. GPT-2's layers store the transpose."""
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def _is_projection(module: nn.Module) -> TypeGuard[nn.Linear | Conv1D]:
    return is_linear(module) or type(module).forward is Conv1D.forward


def _graph(module: nn.Module, projections: Iterable[str]) -> fx.Graph | None:
    """Each projection is one call in it. The tracer knows them by nn.Linear's attributes, which a Conv1D lacks."""
    twin = copy(module)
    twin._modules = module._modules | {name: nn.Linear(1, 1, device="meta") for name in projections}
    return symbolic_graph(twin)


def _claims(module: nn.Module) -> Iterator[tuple[Tensor, Parts]]:
    """Outer modules come first, so a linear layer that none of them has claimed belongs to a mixer."""
    if is_experts(module):
        for name, weight in module.named_parameters():
            if weight.dim() == 3:
                yield weight, ("down",) if name == CUBES["down"] else _FUSED
    elif experts := next(filter(is_experts, module.children()), None):
        count = next(x.shape[0] for x in experts.parameters() if x.dim() == 3)
        for child in module.children():
            matrices = [x for x in child.parameters() if x.dim() == 2]
            # One row makes a gate for a shared expert.
            if len(matrices) == 1 and len(matrices[0]) in (1, count):
                yield matrices[0], ("router",)
    elif _is_projection(module):
        yield module.weight, ("attention",)
    elif len(inspect.signature(type(module).forward).parameters) == 2:
        yield from _mlp(module)


def _mlp(module: nn.Module) -> Iterator[tuple[Tensor, Parts]]:
    layers = {name: child for name, child in module.named_children() if _is_projection(child)}
    graph = _graph(module, layers) if len(layers) in (2, 3) else None
    calls = [node for node in graph.nodes if node.op == "call_module" and node.target in layers] if graph else []
    if len(calls) < 2:
        return
    *inner, down = calls
    yield layers[down.target].weight, ("down",)
    for node in inner:
        layer = layers[node.target]
        if len(inner) == 1:
            width, down_inputs = matrix_of(layer).shape[0], matrix_of(layers[down.target]).shape[1]
            yield layer.weight, _FUSED if width == 2 * down_inputs else ("up",)
        else:
            # Only the gate goes through an activation before the product.
            yield layer.weight, ("up",) if [user.target for user in node.users] == [operator.mul] else ("gate",)
