"""Linear layers run on our kernel only where PyTorch's is the slower one."""

from collections.abc import Sequence
from typing import TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tensorlift.pytorch.ops import linear as ours
from tensorlift.pytorch.ops.checks import is_plain, unsupported
from tensorlift.pytorch.ops.devices import uses_gpu

# With fewer rows, packing the weights costs more than it gains. Backward passes are slow in PyTorch at any size.
_FEWEST_ROWS = 16
# MKL is as fast on the thin matrices of adapters, and quicker to call.
_FEWEST_COLUMNS = 64


def _slow_types() -> frozenset[torch.dtype]:
    cpu = torch.cpu.get_capabilities()
    if not cpu.get("avx2"):
        return frozenset()  # Nothing was measured there.
    slow = {
        torch.bfloat16: not cpu["avx512_bf16"],
        torch.float16: not cpu["avx512_fp16"],
        # MKL does not use AMD's 512-bit vectors.
        torch.float32: cpu["avx512_f"] and "AMD" in str(cpu["cpu_name"]),
    }
    return frozenset(dtype for dtype, is_slow in slow.items() if is_slow)


SLOW_TYPES = _slow_types()


def is_slow(dtype: torch.dtype, shape: Sequence[int]) -> bool:
    """Whether PyTorch is, with a weight of this shape."""
    return dtype in SLOW_TYPES and len(shape) == 2 and (dtype != torch.float32 or min(shape) >= _FEWEST_COLUMNS)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as F.linear, under autocast too."""
    autocast = torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if autocast else weight.dtype
    given = [input, weight] if bias is None else [input, weight, bias]
    if is_slow(dtype, weight.shape) and _is_worth_it(*given) and (autocast or all(x.dtype == dtype for x in given)):
        return ours.linear(*([x.to(dtype) for x in given] if autocast else given))
    return F.linear(input, weight, bias)


def is_linear(module: nn.Module) -> TypeGuard[nn.Linear]:
    """Whether it computes what `forward` does. A subclass of nn.Linear may not."""
    return type(module).forward is nn.Linear.forward


def forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def _is_worth_it(x: Tensor, weight: Tensor, *bias: Tensor) -> bool:
    given = x, weight, *bias
    if unsupported(*given) or not is_plain(*given) or not x.is_cpu or uses_gpu(x):
        return False
    trains = torch.is_grad_enabled() and any(y.requires_grad for y in given)
    return (trains or x.numel() >= _FEWEST_ROWS * weight.shape[1]) and all(y.shape == weight.shape[:1] for y in bias)
