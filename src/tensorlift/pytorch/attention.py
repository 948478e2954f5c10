"""Attention trains on our kernels only where PyTorch's fused one is the slower."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorlift.pytorch import linear
from tensorlift.pytorch.notices import leave_to_pytorch
from tensorlift.pytorch.ops import attention as ours
from tensorlift.pytorch.ops.checks import FLOATS, is_plain, unsupported
from tensorlift.pytorch.ops.devices import uses_gpu

_CPU = torch.cpu.get_capabilities()
# Without AMX, PyTorch's attention makes poor use even of a CPU's bfloat16 instructions.
_BFLOAT16_IS_SLOW = bool(_CPU.get("avx2")) and not _CPU["amx_bf16"]
# Queries lie across the lanes, so a few leave most idle. In 16 bits, that matters only when they decode.
_FEWEST_QUERIES, _FEWEST_IN_FLOAT32 = 16, 64


def is_slow(dtype: torch.dtype) -> bool:
    return dtype in linear.SLOW_TYPES or (dtype == torch.bfloat16 and _BFLOAT16_IS_SLOW)


def attention(*args: Any, **kwargs: Any) -> Tensor:
    """The same as F.scaled_dot_product_attention, under autocast too."""
    call = Call(*args, **kwargs)
    if _is_worth_it(call):
        tensors = call.query, call.key, call.value, call.attn_mask
        reason = unsupported(*tensors[:3]) or (call.obstacle() if is_plain(*tensors) else "a special kind of tensor")
        if reason is None:
            cast: list[Any] = [x if x is None else x.to(_type_of(x)) for x in tensors]
            return ours.attention(*cast, is_causal=call.is_causal, scale=call.scale)
        if not torch.compiler.is_compiling():  # A warning would break the graph.
            leave_to_pytorch("attention", f"it is given {reason}")
    return F.scaled_dot_product_attention(*args, **kwargs)


class Call(NamedTuple):
    """The arguments of F.scaled_dot_product_attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def obstacle(self) -> str | None:
        """What it is given that our kernels do not take."""
        query, key, mask = self.query, self.key, self.attn_mask
        if self.dropout_p:
            return "dropout"
        if not (query.dim() == key.dim() == 4 and key.shape == self.value.shape and key.shape[::3] == query.shape[::3]):
            return "shapes other than a query [B, H, T, D] and a key and a value [B, Hk, S, D]"
        heads, key_heads = query.shape[1], key.shape[1]
        if not key_heads or (heads % key_heads if self.enable_gqa else heads != key_heads):
            return "heads that are not grouped"
        if not 1 <= query.shape[3] <= ours.MOST_HEAD_SIZE:
            return f"heads without 1 to {ours.MOST_HEAD_SIZE} elements"
        if mask is not None and mask.requires_grad:
            return "a mask that needs a gradient"
        if mask is not None and not (mask.dim() in (2, 4) and ours.broadcasts(mask, query, key)):
            return "a mask that is neither [T, S] nor [B, H, T, S]"
        return None


def may_fuse() -> bool:
    """With `sdpa_kernel`, a caller may ask for the plain formula, which has a second derivative."""
    return torch.backends.cuda.flash_sdp_enabled()


def _type_of(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") and x.dtype in FLOATS else x.dtype


def _is_worth_it(call: Call) -> bool:
    query, key, value, mask = call[:4]
    dtype = _type_of(query)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
    if not (trains and query.is_cpu and not uses_gpu(query) and is_slow(dtype) and may_fuse()):
        return False
    if query.is_nested or key.is_nested or min(query.dim(), key.dim()) < 2:
        return False
    if any(_type_of(x) != dtype for x in (key, value)):
        return False  # PyTorch names the fault, as it does for the mask.
    if mask is not None and _type_of(mask) not in (dtype, torch.float32, torch.bool):
        return False
    return query.shape[-2] >= (_FEWEST_IN_FLOAT32 if dtype == torch.float32 else min(_FEWEST_QUERIES, key.shape[-2]))
