"""`optimize`: puts the ops into a model, module by module."""

import torch
from torch import nn

from tensorlift.errors import BadTypeError
from tensorlift.pytorch import attention, findings, linear
from tensorlift.pytorch.findings import Finding, Report
from tensorlift.pytorch.ops import devices
from tensorlift.pytorch.optimize import experts, fusing, lora, loss, mixers, probing, slow_calls
from tensorlift.pytorch.optimize.forwards import replace_forward
from tensorlift.pytorch.optimize.stand_ins import is_projection

# For compiling an optimized model. It is here because marking imports Dynamo: seconds that the ops alone can save.
torch.compiler.assume_constant_result(devices.gpu_obstacle)
torch.compiler.assume_constant_result(attention.may_fuse)


def optimize_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise BadTypeError(f"`model` must be a torch.nn.Module, not {type(model).__name__}")
    found = Report.empty()
    with probing.own_modes():
        for part in (fusing, mixers, experts, lora, loss):
            part.install(model, found)
    # A recurrent layer's small weights go to the ops that it now calls.
    taken = {x for layer in model.modules() if mixers.is_taken_over(layer) for x in (layer, *layer.children())}
    factors = set(lora.fused_factors(model))
    for module in model.modules():
        if "forward" not in vars(module) and (module not in taken or is_projection(module)):
            # A fused adapter's factors are reported with it, though PEFT may yet call them.
            _sort_the_rest(module, Report.empty() if module in factors else found)
    findings.record(found)


def _sort_the_rest(module: nn.Module, found: Report) -> None:
    if linear.is_linear(module) and linear.SLOW_TYPES:
        # Its type may yet change, and so may autocast.
        replace_forward(module, linear.forward)
        if not nn.parameter.is_lazy(module.weight) and linear.is_slow(module.weight.dtype, module.weight.shape):
            found.replaced[Finding("<torch.nn>:0", "linear")] += 1
            return
    elif slow_calls.install(module, found):
        return
    if list(module.parameters(recurse=False)):
        found.left[type(module).__name__] += 1
