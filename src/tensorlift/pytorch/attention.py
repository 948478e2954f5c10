"""Attention trains on our kernels only where PyTorch's fused one is the slower."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorlift.pytorch import linear
from tensorlift.pytorch.notices import leave_to_pytorch
from tensorlift.pytorch.ops import attention as ours
from tensorlift.pytorch.ops.checks import FLOATS, is_plain, unsupported
from tensorlift.pytorch.ops.devices import uses_gpu

_CPU = torch.cpu.get_capabilities()
# Without AMX, PyTorch's attention makes poor use even of a CPU's bfloat16 instructions.
_BFLOAT16_IS_SLOW = bool(_CPU.get("avx2")) and not _CPU["amx_bf16"]
# Queries lie across the lanes, so a few leave most idle. In 16 bits, PyTorch's backward pass is no faster even so.
_FEWEST_IN_FLOAT32 = 64


def is_slow(dtype: torch.dtype) -> bool:
    return dtype in linear.SLOW_TYPES or (dtype == torch.bfloat16 and _BFLOAT16_IS_SLOW)


def cast_type(x: Tensor) -> torch.dtype:
    """The type in which autocast gives it to a product."""
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") and x.dtype in FLOATS else x.dtype


def may_fuse() -> bool:
    """With `sdpa_kernel`, a caller may ask for the plain formula, which has a second derivative."""
    return torch.backends.cuda.flash_sdp_enabled()  # The CPU follows this flag too.


def attention(*args: Any, **kwargs: Any) -> Tensor:
    """The same as F.scaled_dot_product_attention, under autocast too."""
    call = Arguments(*args, **kwargs)
    if _may_replace(call) and call.is_slow(cast_type(call.query)):
        reason = unsupported(*call.heads) if is_plain(*call.heads, call.attn_mask) else "a subclass of Tensor"
        if (reason := reason or call.obstacle()) is None:
            query, key, value = (x.to(cast_type(x)) for x in call.heads)
            mask = None if call.attn_mask is None else call.attn_mask.to(cast_type(call.attn_mask))
            return ours.attention(query, key, value, mask, is_causal=call.is_causal, scale=call.scale)
        if not torch.compiler.is_compiling():  # A warning would break the graph.
            leave_to_pytorch("attention", f"it is given {reason}")
    return F.scaled_dot_product_attention(*args, **kwargs)


class Arguments(NamedTuple):
    """The arguments of F.scaled_dot_product_attention."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def heads(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    def is_slow(self, dtype: torch.dtype) -> bool:
        """Whether PyTorch is, in training. A length that is compiled as dynamic gets no guard, and counts as long."""
        query = self.query
        if not (query.is_cpu and is_slow(dtype)) or uses_gpu(query) or query.is_nested or self.key.is_nested:
            return False
        return dtype != torch.float32 or not statically_known_true(query.shape[-2] < _FEWEST_IN_FLOAT32)

    def obstacle(self) -> str | None:
        """What keeps it from our kernels. For most of these, PyTorch too would leave its fused one."""
        (query, key, value), mask = self.heads, self.attn_mask
        if self.dropout_p:
            return "dropout"
        if isinstance(self.scale, Tensor):
            return "a tensor as its scale"
        if query.dim() != 4 or key.dim() != 4:
            return "tensors without four axes"
        (batch, heads, _, size), (_, key_heads, keys, _) = query.shape, key.shape
        if not key.shape == value.shape == (batch, key_heads, keys, size):
            return "keys or values that differ from the queries in batch or head size"
        if not key_heads or (heads % key_heads if self.enable_gqa else heads != key_heads):
            return "unequal numbers of heads that are not grouped"
        if not 1 <= size <= ours.MOST_HEAD_SIZE:
            return f"a head size outside 1 to {ours.MOST_HEAD_SIZE}"
        if any(x.stride(3) != 1 for x in (query, key, value)):
            return "a last axis that is not contiguous"
        if mask is not None and mask.requires_grad:
            return "a mask that needs a gradient"
        if mask is not None and not (mask.dim() in (2, 4) and ours.broadcasts(mask, query, key)):
            return "a mask that is neither [T, S] nor [B, H, T, S]"
        return None


def _may_replace(call: Arguments) -> bool:
    """A faulty call keeps PyTorch's error."""
    dtype, mask = cast_type(call.query), call.attn_mask
    if any(x.dim() < 2 or cast_type(x) != dtype for x in call.heads):
        return False
    if mask is not None and cast_type(mask) not in (dtype, torch.float32, torch.bool):
        return False
    trains = any(x is not None and x.requires_grad for x in (*call.heads, mask))
    return torch.is_grad_enabled() and trains and may_fuse()
