"""Differentiable PyTorch ops on generated kernels. docs/pytorch.md describes them."""

from tensorlift.pytorch.ops.conv import causal_conv
from tensorlift.pytorch.ops.cubes import LowRank, Override
from tensorlift.pytorch.ops.delta import gated_delta
from tensorlift.pytorch.ops.devices import interpreted
from tensorlift.pytorch.ops.experts import received_experts, received_experts_backward, received_experts_forward
from tensorlift.pytorch.ops.preview import gdn_preview
from tensorlift.pytorch.ops.rows import l2norm, rms_norm, softmax, swiglu

__all__ = [
    "LowRank",
    "Override",
    "causal_conv",
    "gated_delta",
    "gdn_preview",
    "interpreted",
    "l2norm",
    "received_experts",
    "received_experts_backward",
    "received_experts_forward",
    "rms_norm",
    "softmax",
    "swiglu",
]
