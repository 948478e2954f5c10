"""Linear layers, for the types in which PyTorch's own are slow on this CPU."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorlift.arithmetic import ceil_div, round_up
from tensorlift.backends.cpu.ops import matmul as kernels
from tensorlift.pytorch.ops.checks import expect, expect_rows, given, required
from tensorlift.pytorch.ops.devices import uses_gpu
from tensorlift.pytorch.ops.launch import as_matrix, launch, threads_for, with_rows
from tensorlift.pytorch.ops.registry import Gradients, Wanted, define, define_backward, differentiate


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """y [..., O] = x [..., I]·weight [O, I]ᵀ + bias [O], all of one type."""
    given(["bias"], x=x, weight=weight, bias=bias)
    return _linear(x, weight, bias)


def _multiply(y: Tensor, a: Tensor, b: Tensor, bias: Tensor | None = None) -> None:
    """y = a·bᵀ + bias."""
    if uses_gpu(y):
        with torch.autocast(y.device.type, enabled=False):
            y.copy_(F.linear(a, b, bias))
        return
    a, b = (x if 1 in x.stride() else x.contiguous() for x in (a, b))
    threads, (rows, cols) = threads_for(y.numel() * a.shape[1] // 16), y.shape
    # Tall blocks pack the least, and short ones keep every thread busy.
    down = max(1, ceil_div(rows, kernels.BLOCK_ROWS), threads // max(1, ceil_div(cols, kernels.BLOCK_COLS)))
    height = round_up(max(1, ceil_div(rows, down)), kernels.STRIP_ROWS)
    layouts = dict(a_along_depth=a.stride(1) == 1, b_along_depth=b.stride(1) == 1)
    launch(kernels.matmul, threads, y=y, a=a, b=b, bias=with_rows(bias), height=height, **layouts)


@define
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[Tensor]:
    expect_rows("x", x)
    expect("weight", weight, ("O", x.shape[-1]), x, [x.dtype])
    expect("bias", bias, weight.shape[:1], x, [x.dtype])
    yield (y := x.new_empty(*x.shape[:-1], weight.shape[0]))
    _multiply(as_matrix(y), as_matrix(x), weight, bias)


@define_backward("x", "weight")
def _linear_backward(dy: Tensor, x: Tensor | None, weight: Tensor | None, wanted: Wanted) -> Iterator[Gradients]:
    expect("dy", dy)
    expect("x", x, (*dy.shape[:-1], "I"), dy)
    expect("weight", weight, (dy.shape[-1], "I"), dy)
    required("weight", weight, "x" in wanted)
    required("x", x, "weight" in wanted)
    dx = dy.new_empty(*dy.shape[:-1], weight.shape[1]) if weight is not None and "x" in wanted else None
    dweight = dy.new_empty(dy.shape[-1], x.shape[-1]) if x is not None and "weight" in wanted else None
    yield dict(x=dx, weight=dweight)
    dy = as_matrix(dy)
    if dx is not None and weight is not None:
        _multiply(as_matrix(dx), dy, weight.T)
    if dweight is not None and x is not None:
        _multiply(dweight, dy.T, as_matrix(x).T)


def _gradients(dy: Tensor, x: Tensor | None, weight: Tensor | None, wanted: Wanted) -> Gradients:
    dbias = as_matrix(dy).sum(0) if "bias" in wanted else None
    return dict(_linear_backward(dy=dy, x=x, weight=weight, wanted=wanted), bias=dbias)


differentiate(_linear, _gradients, only_for=dict(x=["weight"], weight=["x"]))
