"""Takes over PEFT's LoRA on linear layers.

Nothing about an adapter is built in. Each call reads the layer's state, and leaves to PEFT what the op cannot compute.
"""

import math
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from torch.nn.modules import module as global_hooks

from tensorlift.pytorch import linear
from tensorlift.pytorch.findings import Finding, Report
from tensorlift.pytorch.notices import defined_at, leave_to_pytorch
from tensorlift.pytorch.ops.checks import is_plain, unsupported
from tensorlift.pytorch.ops.devices import uses_gpu
from tensorlift.pytorch.ops.low_rank import low_rank
from tensorlift.pytorch.optimize.forwards import has_hooks, replace_forward, runs

if TYPE_CHECKING:
    from peft.tuners.lora import Linear

# At higher ranks PyTorch's packed matmuls catch up, and sooner where there is no cast of x to save.
_MOST_RANK = 16
_MOST_RANK_WITH_CAST = 32
# With fewer elements in x and the result together, as in decoding, PyTorch's ops are the quicker to call.
_FEWEST_ELEMENTS = 1 << 18


def install(model: nn.Module, found: Report) -> None:
    # A model that has PEFT's layers has imported them.
    peft = sys.modules.get("peft.tuners.lora.layer")
    layers: list[Linear] = [x for x in model.modules() if peft and type(x) is peft.Linear and "forward" not in vars(x)]
    if not (peft and layers):
        return
    is_known = _is_known(peft)
    for layer in layers:
        original = type(layer).forward
        location = defined_at(original)
        if reason := _refusal(layer) if is_known else "its forward is not the one of PEFT that tensorlift knows":
            found.refused[Finding(location, f"not low_rank: {reason}.")] += 1
            continue
        replace_forward(layer, forward, original)
        if _fused_name(layer) is not None:
            found.replaced[Finding(location, "low_rank")] += 1


def fused_factors(model: nn.Module) -> Iterator[nn.Module]:
    """The linear layers whose weights go to the op."""
    layer: Linear
    for layer in model.modules():
        if runs(layer, forward) and (name := _fused_name(layer)) is not None:
            yield from (layer.lora_A[name], layer.lora_B[name])


def forward(layer: "Linear", original: Callable[..., Tensor], /, x: Tensor, *args: object, **kwargs: object) -> Tensor:
    if _may_gain(layer, x):
        if args or kwargs:
            reason: str | None = "it is given further arguments, such as adapter_names"
        elif type(layer).forward is not original:
            reason = "its class has been given another forward"
        else:
            reason = _refusal(layer) or _obstacle(layer, x)
        if not reason:
            return _fused(layer, x)
        if not torch.compiler.is_compiling():  # A warning would break the graph.
            leave_to_pytorch("a LoRA adapter", reason)
    return type(layer).forward(layer, x, *args, **kwargs)


def _fused(layer: "Linear", x: Tensor) -> Tensor:
    (name,) = _active(layer)
    down, up, dropout, scale = layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name], layer.scaling[name]
    a, b = down.weight, up.weight
    base = layer.base_layer(x)
    if not _is_idle(dropout):
        x = dropout(x.to(a.dtype))  # As PEFT calls it, so that a seed gives the same mask.
    elif a.dtype != torch.float32:
        x = x.to(a.dtype)  # Only a cast that may round is needed.
    if not is_plain(base, x) or unsupported(base, x) or base.shape != (*x.shape[:-1], b.shape[0]):
        return (base + up(down(x.to(a.dtype))) * scale).to(base.dtype)  # An unusual base layer has already run.
    return low_rank(base, x, a.float(), b.float(), float(scale))


def _active(layer: "Linear") -> list[str]:
    return [name for name in layer.active_adapters if name in layer.lora_A]


def _suits(x: Tensor, rank: int, factor_dtype: torch.dtype) -> bool:
    most_rank = _MOST_RANK if x.dtype == factor_dtype else _MOST_RANK_WITH_CAST
    return x.is_cpu and not uses_gpu(x) and rank <= most_rank


def _fused_name(layer: "Linear") -> str | None:
    """The adapter that the op takes if the input is large, and is of the base weight's type and device."""
    names = _active(layer)
    if not names or _refusal(layer):
        return None
    (name,) = names
    a = layer.lora_A[name].weight
    return name if _suits(next(layer.base_layer.parameters(), a), layer.r[name], a.dtype) else None


def _may_gain(layer: "Linear", x: object) -> bool:
    """Whether the op beats PyTorch's own on this input. Where it does not, PEFT's code runs without a warning."""
    if torch.compiler.is_exporting() or torch.jit.is_tracing() or not isinstance(x, Tensor):
        return False  # A recorded graph keeps PyTorch's own ops.
    if layer.disable_adapters or layer.merged or x.is_nested or not (names := _active(layer)):
        return False
    a = layer.lora_A[names[0]]._parameters.get("weight")  # A replaced factor may have none.
    if not _suits(x, layer.r[names[0]], x.dtype if a is None else a.dtype):
        return False
    if torch.compiler.is_compiling() and torch.is_grad_enabled():
        return True  # A test of the size would compile a training step again when the length changes.
    return x.numel() + math.prod(x.shape[:-1]) * layer.out_features >= _FEWEST_ELEMENTS


def _refusal(layer: "Linear") -> str | None:
    """Why the active adapters are more than the op's formula."""
    names = _active(layer)
    if len(names) > 1:
        return "several adapters are active"
    for name in names:
        down, up = layer.lora_A[name], layer.lora_B[name]
        if name in layer.lora_variant:
            return "it is a variant of LoRA, such as DoRA"
        if not (_is_bare_linear(down) and _is_bare_linear(up)):
            return "`lora_A` or `lora_B` was replaced, or has hooks"
        if down.bias is not None or up.bias is not None:
            return "it has a bias"
        if not isinstance(layer.scaling[name], int | float):
            return "its scaling is not a number"
    return None


def _obstacle(layer: "Linear", x: Tensor) -> str | None:
    """Why the op cannot take this call."""
    (name,) = _active(layer)
    a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
    if kind := unsupported(x, a, b):
        return f"it is given {kind}"
    if not is_plain(x, a, b):
        return "it is given a subclass of Tensor, or a sparse tensor"
    if a.dtype != b.dtype or not (layer.cast_input_dtype_enabled or x.dtype == a.dtype):
        return "its input and factors have an unexpected mix of types"
    if (
        global_hooks._global_forward_pre_hooks
        or global_hooks._global_forward_hooks
        or global_hooks._global_backward_pre_hooks
        or global_hooks._global_backward_hooks
    ):
        return "there are hooks on all modules"
    return None


def _is_bare_linear(module: nn.Module) -> bool:
    is_stock = "forward" not in vars(module) or runs(module, linear.forward)
    return type(module) is nn.Linear and is_stock and not has_hooks(module)


def _is_idle(dropout: nn.Module) -> bool:
    keeps_all = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.training)
    return keeps_all and "forward" not in vars(dropout) and not has_hooks(dropout)


def _is_known(peft: ModuleType) -> bool:
    """Whether the forward is PEFT's own, and this version of it has the state and the formula that are read here."""
    try:
        config = peft.LoraConfig(init_lora_weights=False)
        layer = peft.Linear(nn.Linear(5, 7), "probe", config=config, r=3, lora_alpha=5).float()
        x = torch.randn(2, 5).float()
        expected = layer.base_layer(x) + x @ layer.lora_A.probe.weight.T @ layer.lora_B.probe.weight.T * 5 / 3
        is_own = peft.Linear.forward.__code__.co_filename == peft.Linear.__init__.__code__.co_filename
        has_state = hasattr(layer, "lora_variant") and hasattr(layer, "cast_input_dtype_enabled")
        return is_own and has_state and torch.allclose(layer(x), expected, atol=1e-5)
    except Exception:  # Another version can fail in any way.
        return False
