"""Redirects the functions that PyTorch is slow at on this CPU, while a module that calls them trains."""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tensorlift.pytorch import attention, linear
from tensorlift.pytorch.findings import Finding, Report
from tensorlift.pytorch.notices import defined_at
from tensorlift.pytorch.ops.checks import FLOATS
from tensorlift.pytorch.optimize.forwards import replace_forward

# Names in a forward that suggest such a call. A wrong guess costs only time.
_HINTS = {"linear": "linear", "ALL_ATTENTION_FUNCTIONS": "attention", "scaled_dot_product_attention": "attention"}
_IS_SLOW = {"linear": linear.is_slow, "attention": lambda dtype, shape: attention.is_slow(dtype)}


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear:
            func = linear.linear
        elif func is F.scaled_dot_product_attention:
            func = attention.attention
        return func(*args, **kwargs or {})


def install(module: Any, found: Report) -> bool:
    """Whether that changes anything at the module's present type."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    calls = {_HINTS[name] for name in (code.co_names if code else ()) if name in _HINTS}
    if not calls or not any(map(attention.is_slow, FLOATS)):
        return False
    replace_forward(module, forward)
    weights = [x for x in module.parameters() if not nn.parameter.is_lazy(x)]
    slow = [call for call in calls if any(_IS_SLOW[call](x.dtype, x.shape) for x in weights)]
    found.replaced.update(Finding(defined_at(type(module).forward), call) for call in slow)
    return bool(slow)


def forward(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    types = [x.dtype for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    types += [torch.get_autocast_dtype("cpu")] * torch.is_autocast_enabled("cpu")
    # The mode sees every call on a tensor, which decoding would feel.
    if not (torch.is_grad_enabled() and any(attention.is_slow(dtype) for dtype in types)):
        return type(module).forward(module, *args, **kwargs)
    with _Redirect():
        return type(module).forward(module, *args, **kwargs)
