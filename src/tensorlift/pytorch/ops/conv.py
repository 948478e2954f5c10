"""The causal convolution."""

from typing import Any

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops import conv as kernels
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import INTEGERS, expect, given, required
from tensorlift.pytorch.ops.launch import launch, threads_for
from tensorlift.pytorch.ops.registry import Gradients, define, define_backward, differentiate

# Taps are unrolled. Models have four or so.
MOST_TAPS = 64
ACTIVATIONS = (None, "silu", "swish")


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    seq_idx: Tensor | None = None,
) -> Tensor:
    """y [B, C, T] at t = activation(bias [C] + Σⱼ weight [C, K] at j · x at t − (K − 1) + j), in x's type.

    x counts as zero before the start, and wherever the integers `seq_idx` [B, T] name another sequence than at t.
    """
    given(["bias", "seq_idx"], x=x, weight=weight, bias=bias, seq_idx=seq_idx)
    if activation not in ACTIVATIONS:
        raise BadValueError(f"`activation` must be None, 'silu' or 'swish', not {activation!r}")
    return _CONV(x, weight, bias, activation is not None, seq_idx)


def _check(x: Tensor, weight: Tensor | None, bias: Tensor | None, seq_idx: Tensor | None, taps: int) -> None:
    batch, channels, tokens = x.shape
    expect("weight", weight, (channels, taps), x)
    expect("bias", bias, (channels,), x)
    expect("seq_idx", seq_idx, (batch, tokens), x, INTEGERS)
    if not 1 <= taps <= MOST_TAPS:
        raise BadValueError(f"`weight` must have 1 to {MOST_TAPS} taps, not {taps}")


def _channels_last(x: Tensor) -> bool:
    """Models transpose their rows of channels into x, and back again."""
    return bool(x.stride(1) == 1 and x.shape[1] > 1)


def _empty(like: Tensor, channels_last: bool) -> Tensor:
    order = (0, 2, 1) if channels_last else (0, 1, 2)
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)


def _laid_out(x: Tensor | None, channels_last: bool) -> Tensor | None:
    if x is None or x.stride(1 if channels_last else 2) == 1:
        return x
    return x.mT.contiguous().mT if channels_last else x.contiguous()


def _new_output(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, seq_idx: Tensor | None) -> Tensor:
    expect("x", x, "BCT")
    expect("weight", weight, (x.shape[1], "K"), x)
    _check(x, weight, bias, seq_idx, weight.shape[1])
    return _empty(x, _channels_last(x))


def _fill_output(y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, seq_idx: Tensor | None) -> None:
    shape = kernels.ConvShape(weight.shape[1], silu, _channels_last(x))
    rows = _laid_out(x, shape.channels_last)
    launch(kernels.causal_conv, threads_for(x.numel()), shape, y, rows, weight, bias, seq_idx)


def _new_gradients(
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    shape: list[int],
    wanted: list[bool],
) -> Gradients:
    """`shape` holds the fields of a ConvShape. The parameters' gradients are float32, which autograd rounds."""
    taps, silu, channels_last = shape
    expect("dy", dy, "BCT")
    expect("x", x, dy.shape, dy)
    _check(dy, weight, bias, seq_idx, taps)
    required("x", x, bool(silu) or wanted[1])
    required("weight", weight, bool(silu) or wanted[0])
    return [
        _empty(dy, bool(channels_last)) if wanted[0] else None,
        dy.new_empty(dy.shape[1], taps, dtype=torch.float32) if wanted[1] else None,
        dy.new_empty(dy.shape[1], dtype=torch.float32) if wanted[2] else None,
    ]


def _fill_gradients(gradients: Gradients, dy: Tensor, x: Tensor | None, *others: Any) -> None:
    *small, (taps, silu, channels_last) = others
    shape = kernels.ConvShape(taps, bool(silu), bool(channels_last))
    large = (_laid_out(tensor, shape.channels_last) for tensor in (dy, x))
    launch(kernels.causal_conv_backward, threads_for(dy.numel()), shape, *gradients, *large, *small)


def _save(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, seq_idx: Any) -> None:
    """The activation's input is computed again, which costs less than reading it back."""
    ctx.save_for_backward(
        x if silu or weight.requires_grad else None,
        weight if silu or x.requires_grad else None,
        bias if silu else None,
        seq_idx,
    )
    ctx.shape = [int(weight.shape[1]), int(silu), int(_channels_last(x))]


_CONV = define(
    "causal_conv(Tensor x, Tensor weight, Tensor? bias, bool silu, Tensor? seq_idx) -> Tensor",
    _new_output,
    _fill_output,
)
_backward = define_backward(
    "causal_conv_backward(Tensor dy, Tensor? x, Tensor? weight, Tensor? bias, Tensor? seq_idx, int[3] shape,"
    " bool[3] wanted) -> Tensor[]",
    _new_gradients,
    _fill_gradients,
)
differentiate(_CONV, _save, lambda ctx, dy: _backward(dy, *ctx.saved_tensors, ctx.shape, ctx.needs_input_grad[:3]))
