"""Redirects the functions that PyTorch is slow at on this CPU, while a module that calls them trains."""

import inspect
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tensorlift.pytorch import attention, linear
from tensorlift.pytorch.findings import Finding, Report
from tensorlift.pytorch.notices import defined_at
from tensorlift.pytorch.ops.checks import FLOATS
from tensorlift.pytorch.optimize.forwards import replace_forward


class _Redirect(TorchFunctionMode):
    """Leaves alone what a checkpoint inside the module runs.

    The backward pass runs that again without this mode, and would give our ops the tensors that PyTorch's had saved.
    """

    def __init__(self) -> None:
        super().__init__()
        self.outer_hooks = _saving_hooks()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        if func is F.linear and _saving_hooks() == self.outer_hooks:
            func = linear.linear
        elif func is F.scaled_dot_product_attention and _saving_hooks() == self.outer_hooks:
            func = attention.attention
        return func(*args, **kwargs or {})


def _saving_hooks() -> object:
    """Each checkpoint has its own. Dynamo traces one only once for both passes, so a whole trace counts as one."""
    return "traced" if torch.compiler.is_compiling() else torch._C._autograd._top_saved_tensors_default_hooks(True)


def install(module: nn.Module, found: Report) -> bool:
    """Whether that changes anything at the module's present type. The names in its forward suggest what it calls."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    names = set(code.co_names if code else ())
    projects = "linear" in names and not hasattr(module, "linear")
    calls_sdpa, dispatches = "scaled_dot_product_attention" in names, "ALL_ATTENTION_FUNCTIONS" in names
    if not (projects or calls_sdpa or dispatches) or not any(map(attention.is_slow, FLOATS)):
        return False
    # Any mode turns off the fused path of PyTorch's own transformer layers, which gives padding other values.
    if any(isinstance(x, nn.MultiheadAttention) for x in module.modules()):
        return False
    replace_forward(module, forward)
    weights: list[Tensor] = [x for x in module.parameters() if not nn.parameter.is_lazy(x)]
    chosen = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa")
    attends = calls_sdpa or (dispatches and chosen == "sdpa")
    slow = {
        "linear": projects and any(linear.is_slow(x.dtype, x.shape) for x in weights),
        "attention": attends and any(attention.is_slow(x.dtype) for x in weights or [torch.empty(0)]),
    }
    found.replaced.update(Finding(defined_at(type(module).forward), op) for op, is_slow in slow.items() if is_slow)
    return any(slow.values())


def forward(module: nn.Module, /, *args: object, **kwargs: object) -> object:
    # The mode sees every call on a tensor, which decoding would feel.
    if not (torch.is_grad_enabled() and _may_gain(*args, *kwargs.values())):
        return type(module).forward(module, *args, **kwargs)
    with _Redirect():
        return type(module).forward(module, *args, **kwargs)


def _may_gain(*arguments: object) -> bool:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return False  # A recorded graph keeps PyTorch's own ops.
    floats = [x for x in arguments if isinstance(x, Tensor) and x.is_floating_point()]
    # Attention is slow in every type in which a linear layer is.
    return not floats or any(x.is_cpu and attention.is_slow(attention.cast_type(x)) for x in floats)
