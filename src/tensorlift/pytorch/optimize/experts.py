"""Takes over transformers' experts, and PEFT's low-rank adapters on them.

transformers' own batched implementations define such a module by its two cubes, a few flags and `_apply_gate`.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from tensorlift.frontend.lift import lift_function
from tensorlift.pytorch.findings import Finding, Report
from tensorlift.pytorch.notices import defined_at, leave_to_pytorch
from tensorlift.pytorch.ops.checks import unsupported
from tensorlift.pytorch.ops.cubes import LowRank
from tensorlift.pytorch.ops.experts import Extras, routed_experts
from tensorlift.pytorch.ops.rows import swiglu
from tensorlift.pytorch.optimize.forwards import replace_forward, runs
from tensorlift.pytorch.optimize.probing import agree
from tensorlift.pytorch.optimize.settings import Setting, change_in, settings_of
from tensorlift.pytorch.optimize.stand_ins import structure
from tensorlift.specs import RefusedError, SliceSpec, SwiGluSpec

CUBES = {"gate_up": "gate_up_proj", "down": "down_proj"}
_FLAGS = {"has_gate": True, "is_concatenated": True, "has_bias": False, "is_transposed": False}
_FLAGS |= {"has_post_expert_norm": False, "_is_expert_parallel": False}


def is_experts(module: nn.Module) -> bool:
    return hasattr(type(module), "_apply_gate") and hasattr(module, "is_concatenated")


def is_taken_over(module: nn.Module) -> bool:
    return runs(module, forward)


def install(model: Any, found: Report) -> None:
    refusals: dict[Hashable, str | None] = {}
    for module in model.modules():
        if is_experts(module) and "forward" not in vars(module):
            if (key := structure(module)) not in refusals:
                refusals[key] = refusal(module)
            location = defined_at(type(module).forward)
            if reason := refusals[key]:
                found.refused[Finding(location, f"not received_experts: {reason}.")] += 1
            else:
                replace_forward(module, forward, tuple(settings_of(module)))
                found.replaced[Finding(location, "received_experts")] += 1
    for module in model.modules():
        if _is_adapter(module) and is_taken_over(module.get_base_layer()) and "forward" not in vars(module):
            replace_forward(module, adapted_forward)


def refusal(module: Any) -> str | None:
    if any(getattr(module, flag, value) != value for flag, value in _FLAGS.items()):
        return "they have biases or a norm, or their cubes are not gate, up and down with rows for outputs"
    width = module.gate_up_proj.shape[1]
    try:
        specs = lift_function(lambda x: module._apply_gate(x), torch.zeros(5, width).float()).program.specs
    except RefusedError:
        specs = ()
    is_swiglu = [type(spec) for spec in specs] == [SliceSpec, SliceSpec, SwiGluSpec]
    if not (
        is_swiglu and agree(lambda x: swiglu(*x.chunk(2, -1)), module._apply_gate, [torch.randn(5, width).float()])
    ):
        return "their activation is not a SwiGLU with the gate first"
    return None


def forward(
    module: nn.Module,
    settings: Sequence[Setting],
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    adapters: Extras = None,
) -> Tensor:
    cubes = {name: getattr(module, attribute) for name, attribute in CUBES.items()}
    kind = unsupported(hidden_states, top_k_weights, *cubes.values())
    if reason := f"it is given {kind}" if kind else change_in(settings):
        leave_to_pytorch(type(module).__name__, reason)
        return type(module).forward(module, hidden_states, top_k_index, top_k_weights)
    if parametrize.is_parametrized(module):
        leave_to_pytorch("the folding of adapters into experts", "it is slow; call optimize() after adding one adapter")
    x = hidden_states.to(cubes["down"].dtype)
    return routed_experts(x, top_k_index, top_k_weights, cubes, adapters, None).to(hidden_states.dtype)


def _is_adapter(module: nn.Module) -> bool:
    return hasattr(type(module), "get_delta_factors") and module.parameter_name in CUBES.values()


def adapted_forward(outermost: Any, x: Tensor, *args: Tensor, **kwargs: object) -> Tensor:
    """PEFT would fold the factors into a cube, and then need that whole cube's gradient."""
    layer, adapters = outermost, {}
    _, settings = outermost.get_base_layer().forward.args
    while _is_adapter(layer):
        active = [name for name in layer.active_adapters if name in layer.lora_A]
        cube = layer.parameter_name.removesuffix("_proj")
        plain = len(active) == 1 and not (layer.disable_adapters or layer.merged) and cube not in adapters
        if not plain or kwargs.get("adapter_names") or unsupported(x, layer.get_param()) or change_in(settings):
            return type(outermost).forward(outermost, x, *args, **kwargs)
        b, a, scale = layer.get_delta_factors(active[0])
        layer, adapters[cube] = layer.base_layer, LowRank(a, b, scale)
    return layer(x, *args, **kwargs, adapters=adapters)
