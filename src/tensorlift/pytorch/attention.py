"""Attention stays with PyTorch, but trains in float32 where PyTorch's 16-bit matmuls are slow."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorlift.pytorch import linear

FINDING = "PyTorch's attention, in float32"


def is_slow(dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and dtype in linear.SLOW_TYPES


def attention(query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any) -> Tensor:
    """The same as F.scaled_dot_product_attention, under autocast too."""
    given, autocast = (query, key, value), torch.is_autocast_enabled("cpu")
    dtype = torch.get_autocast_dtype("cpu") if autocast else query.dtype
    types = (dtype, torch.float32) if autocast else (dtype,)
    trains = torch.is_grad_enabled() and any(x.requires_grad for x in given)
    if not (trains and is_slow(dtype) and all(x.is_cpu and x.dtype in types for x in given)):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kwargs)
    mask = attn_mask.float() if attn_mask is not None and attn_mask.is_floating_point() else attn_mask
    with torch.autocast("cpu", enabled=False):
        y = F.scaled_dot_product_attention(query.float(), key.float(), value.float(), mask, *args, **kwargs)
    return y.to(dtype)
