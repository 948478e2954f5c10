"""The causal convolution."""

from collections.abc import Iterator

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops import conv as kernels
from tensorlift.backends.op_records import ConvShape
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import INTEGERS, expect, given, required
from tensorlift.pytorch.ops.launch import launch, threads_for
from tensorlift.pytorch.ops.registry import Gradients, Wanted, define, define_backward, differentiate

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
    return _causal_conv(x, weight, bias, activation is not None, seq_idx)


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


@define
def _causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, seq_idx: Tensor | None
) -> Iterator[Tensor]:
    expect("x", x, "BCT")
    expect("weight", weight, (x.shape[1], "K"), x)
    _check(x, weight, bias, seq_idx, weight.shape[1])
    op = ConvShape(weight.shape[1], silu, _channels_last(x))
    yield (y := _empty(x, op.channels_last))
    rows = _laid_out(x, op.channels_last)
    launch(kernels.causal_conv, threads_for(x.numel()), op=op, y=y, x=rows, weight=weight, bias=bias, seq_idx=seq_idx)


@define_backward("x", "weight", "bias")
def _causal_conv_backward(
    dy: Tensor,
    x: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seq_idx: Tensor | None,
    shape: tuple[int, int, int],
    wanted: Wanted,
) -> Iterator[Gradients]:
    """`shape` holds the fields of a ConvShape. The parameters' gradients are float32, which autograd rounds."""
    taps, silu, channels_last = shape
    op = ConvShape(taps, bool(silu), bool(channels_last))
    expect("dy", dy, "BCT")
    expect("x", x, dy.shape, dy)
    _check(dy, weight, bias, seq_idx, taps)
    required("x", x, op.silu or "weight" in wanted)
    required("weight", weight, op.silu or "x" in wanted)
    dx = _empty(dy, op.channels_last) if "x" in wanted else None
    dweight = dy.new_empty(dy.shape[1], taps, dtype=torch.float32) if "weight" in wanted else None
    dbias = dy.new_empty(dy.shape[1], dtype=torch.float32) if "bias" in wanted else None
    yield dict(x=dx, weight=dweight, bias=dbias)
    large = dict(dx=dx, dy=_laid_out(dy, op.channels_last), x=_laid_out(x, op.channels_last))
    small = dict(dweight=dweight, dbias=dbias, weight=weight, bias=bias, seq_idx=seq_idx)
    launch(kernels.causal_conv_backward, threads_for(dy.numel()), op=op, **large, **small)


def _saved(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, wanted: Wanted) -> dict[str, object]:
    """The activation's input is computed again, which costs less than reading it back."""
    return dict(
        x=x if silu or "weight" in wanted else None,
        weight=weight if silu or "x" in wanted else None,
        bias=bias if silu else None,
        shape=[int(weight.shape[1]), int(silu), int(_channels_last(x))],
    )


differentiate(_causal_conv, _causal_conv_backward, derive=_saved)
