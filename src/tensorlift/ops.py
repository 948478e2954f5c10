"""Differentiable PyTorch ops on generated kernels. docs/pytorch.md describes them."""

from tensorlift.pytorch.ops.conv import causal_conv
from tensorlift.pytorch.ops.delta import gated_delta
from tensorlift.pytorch.ops.rows import l2norm, rms_norm, softmax, swiglu

__all__ = ["causal_conv", "gated_delta", "l2norm", "rms_norm", "softmax", "swiglu"]
