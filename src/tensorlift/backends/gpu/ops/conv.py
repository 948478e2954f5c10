"""The causal convolution of x [B, C, T], in any layout."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.gpu.maths import Block, Int, kernel, load, silu_slope, store
from tensorlift.backends.gpu.ops.arrays import Array, at, launch
from tensorlift.backends.op_records import ConvShape

_CHANNELS, _TOKENS = tl.constexpr(64), tl.constexpr(32)


def _grid(x: Tensor) -> tuple[int, int]:
    return len(x) * ceil_div(x.shape[2], _TOKENS.value), ceil_div(x.shape[1], _CHANNELS.value)


def _launch(function: triton.JITFunction, like: Tensor, op: ConvShape, /, **named: object) -> None:
    _, channels, tokens = like.shape
    launch(function, like.device, _grid(like), rows=tokens, channels=channels, taps=op.taps, **named)


@triton.jit
def _own_tile(rows: Int, channels: Int) -> tuple[Int, Block, Block, Block]:
    """A sequence of the batch, its channels [C, 1] and tokens [1, T], and which channels exist."""
    across = tl.cdiv(rows, _TOKENS)
    channel = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)[:, None]
    token = tl.program_id(0) % across * _TOKENS + tl.arange(0, _TOKENS)[None, :]
    return tl.program_id(0) // across, channel, token, channel < channels


@triton.jit
def _neighbours(x: Array, names: Array, rows: Int, channels: Int, distance: Int) -> Block:
    """x that many tokens on, or zero outside the token's own sequence."""
    batch, channel, token, live = _own_tile(rows, channels)
    seen = (token < rows) & (token + distance >= 0) & (token + distance < rows)
    if names is not None:
        seen &= tl.load(at(names, batch, token), seen, 0) == tl.load(at(names, batch, token + distance), seen, 0)
    return load(at(x, batch, channel, token + distance), live & seen)


@triton.jit
def _convolved(
    x: Array, weight: Array, bias: Array, names: Array, rows: Int, channels: Int, taps: Int, direction: tl.constexpr
) -> Block:
    _batch, channel, _token, live = _own_tile(rows, channels)
    total = tl.zeros((_CHANNELS, _TOKENS), tl.float32)
    for tap in range(taps):
        distance = direction * (taps - 1 - tap)
        total += load(at(weight, channel, tap), live) * _neighbours(x, names, rows, channels, distance)
    return total if bias is None else total + load(at(bias, channel), live)


def causal_conv(
    op: ConvShape, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, seq_idx: Tensor | None
) -> None:
    _launch(_conv, x, op, y=y, x=x, weight=weight, bias=bias, names=seq_idx, SILU=op.silu)


@kernel
def _conv(
    rows: Int, channels: Int, taps: Int, y: Array, x: Array, weight: Array, bias: Array, names: Array,
    SILU: tl.constexpr, DIRECTION: tl.constexpr = -1,
) -> None:  # fmt: skip
    batch, channel, token, live = _own_tile(rows, channels)
    total = _convolved(x, weight, bias, names, rows, channels, taps, DIRECTION)
    store(at(y, batch, channel, token), total * tl.sigmoid(total) if SILU else total, live & (token < rows))


def causal_conv_backward(
    op: ConvShape, dx: Tensor | None, dweight: Tensor | None, dbias: Tensor | None, dy: Tensor, x: Tensor | None,
    weight: Tensor | None, bias: Tensor | None, seq_idx: Tensor | None,
) -> None:  # fmt: skip
    inner = torch.empty_like(dy, dtype=torch.float32) if op.silu and dx is not None else None
    tiles, _ = _grid(dy)
    dweights, dbiases = (None if total is None else total.new_empty(tiles, *total.shape) for total in (dweight, dbias))
    if any(each is not None for each in (inner, dweights, dbiases)):
        operands = dict(dy=dy, x=x, weight=weight, bias=bias, names=seq_idx, SILU=op.silu)
        _launch(_inner_gradients, dy, op, inner=inner, dweights=dweights, dbiases=dbiases, **operands)
    if dx is not None:
        gradient = dy if inner is None else inner
        _launch(_conv, dy, op, y=dx, x=gradient, weight=weight, bias=None, names=seq_idx, SILU=False, DIRECTION=1)
    for total, shares in (dweight, dweights), (dbias, dbiases):
        if shares is not None:
            torch.sum(shares, 0, out=total)


@kernel
def _inner_gradients(
    rows: Int, channels: Int, taps: Int, inner: Array, dweights: Array, dbiases: Array, dy: Array, x: Array,
    weight: Array, bias: Array, names: Array, SILU: tl.constexpr,
) -> None:  # fmt: skip
    """The gradient before the activation, and this tile's shares of the parameters' gradients."""
    batch, channel, token, live = _own_tile(rows, channels)
    gradient = load(at(dy, batch, channel, token), live & (token < rows))
    if SILU:
        gradient *= silu_slope(_convolved(x, weight, bias, names, rows, channels, taps, -1))
    if inner is not None:
        tl.store(at(inner, batch, channel, token), gradient, live & (token < rows))
    if dbiases is not None:
        tl.store(at(dbiases, tl.program_id(0), channel), tl.sum(gradient, 1, keep_dims=True), live)
    if dweights is not None:
        for tap in range(taps):
            share = tl.sum(gradient * _neighbours(x, names, rows, channels, tap - (taps - 1)), 1, keep_dims=True)
            tl.store(at(dweights, tl.program_id(0), channel, tap), share, live)
