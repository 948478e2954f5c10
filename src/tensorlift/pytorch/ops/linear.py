"""Linear layers, for the types in which PyTorch's own are slow on this CPU."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorlift.backends.cpu.ops import matmul as kernels
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import expect, given, required
from tensorlift.pytorch.ops.devices import uses_gpu
from tensorlift.pytorch.ops.launch import launch, threads_for
from tensorlift.pytorch.ops.registry import Gradients, define, define_backward, differentiate


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """y [..., O] = x [..., I]·weight [O, I]ᵀ + bias [O], all of one type."""
    given(["bias"], x=x, weight=weight, bias=bias)
    return _LINEAR(x, weight, bias)


def _multiply(y: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> None:
    """y = a·bᵀ + bias."""
    if uses_gpu(y):
        with torch.autocast(y.device.type, enabled=False):
            y.copy_(F.linear(a, b, bias))
        return
    a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    threads, (rows, cols) = threads_for(y.numel() * a.shape[1] // 16), y.shape
    # Tall blocks pack the least, and short ones keep every thread busy.
    down = max(1, math.ceil(rows / kernels.BLOCK_ROWS), threads // max(1, math.ceil(cols / kernels.BLOCK_COLS)))
    height = max(1, math.ceil(rows / down / kernels.STRIP_ROWS)) * kernels.STRIP_ROWS
    layouts = kernels.Layouts(a.stride(1) == 1, b.stride(1) == 1)
    launch(kernels.matmul, threads, layouts, y, a, b, bias if bias is None else bias.contiguous(), height)


def _rows(x: Tensor) -> Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _new_output(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    expect("x", x)
    if not x.dim():
        raise BadValueError("`x` must have at least one axis")
    expect("weight", weight, ("O", x.shape[-1]), x, [x.dtype])
    expect("bias", bias, weight.shape[:1], x, [x.dtype])
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _new_gradients(dy: Tensor, x: Tensor | None, weight: Tensor | None, wanted: list[bool]) -> Gradients:
    expect("dy", dy)
    expect("x", x, (*dy.shape[:-1], "I"), dy)
    expect("weight", weight, (dy.shape[-1], "I"), dy)
    required("weight", weight, wanted[0])
    required("x", x, wanted[1])
    return [
        dy.new_empty(*dy.shape[:-1], weight.shape[1]) if weight is not None and wanted[0] else None,
        dy.new_empty(dy.shape[-1], x.shape[-1]) if x is not None and wanted[1] else None,
    ]


def _fill_gradients(gradients: Gradients, dy: Tensor, x: Tensor, weight: Tensor) -> None:
    (dx, dweight), dy = gradients, _rows(dy)
    if dx is not None:
        _multiply(_rows(dx), dy, weight.T)
    if dweight is not None:
        _multiply(dweight, dy.T, _rows(x).T)


def _save(ctx: Any, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    ctx.save_for_backward(x if weight.requires_grad else None, weight if x.requires_grad else None)


def _gradients(ctx: Any, dy: Tensor) -> Gradients:
    *wanted, biased = ctx.needs_input_grad
    return [*_backward(dy, *ctx.saved_tensors, wanted), _rows(dy).sum(0) if biased else None]


_LINEAR = define(
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    _new_output,
    lambda y, x, weight, bias: _multiply(_rows(y), _rows(x), weight, bias),
)
_backward = define_backward(
    "linear_backward(Tensor dy, Tensor? x, Tensor? weight, bool[2] wanted) -> Tensor[]", _new_gradients, _fill_gradients
)
differentiate(_LINEAR, _save, _gradients)
