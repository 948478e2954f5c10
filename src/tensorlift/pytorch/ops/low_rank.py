"""A LoRA adapter's whole update of a layer's output. It has no GPU kernels."""

import math
from typing import Any

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops import low_rank as kernels
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import expect, given, required
from tensorlift.pytorch.ops.devices import uses_gpu
from tensorlift.pytorch.ops.launch import launch, threads_for, with_rows
from tensorlift.pytorch.ops.registry import Gradients, define, define_backward, differentiate

_FLOAT32 = [torch.float32]


def low_rank(base: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor:
    """base [..., O] + scale·x [..., I]·a [R, I]ᵀ·b [O, R]ᵀ, rounded once to base's type. The factors are float32."""
    given(base=base, x=x, a=a, b=b)
    return _LOW_RANK(base, x, a, b, scale)[0]


def _rows(x: Any) -> Any:
    """An optional tensor as a matrix."""
    return x if x is None else with_rows(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))


def _expect_rows(name: str, x: Tensor) -> None:
    expect(name, x)
    if not x.dim():
        raise BadValueError(f"`{name}` must have at least one axis")
    if uses_gpu(x):
        raise BadValueError(f"`{name}` must be on the CPU, since low_rank has no GPU kernels")


def _new_outputs(base: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The result, and the narrow rows scale·x·aᵀ, from which b's gradient follows."""
    _expect_rows("base", base)
    *leading, outputs = base.shape
    expect("x", x, (*leading, "I"), base)
    expect("a", a, ("R", x.shape[-1]), base, _FLOAT32)
    expect("b", b, (outputs, a.shape[0]), base, _FLOAT32)
    return base.new_empty(base.shape), a.new_empty(math.prod(leading), a.shape[0])


def _fill_outputs(results: tuple[Tensor, Tensor], base: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> None:
    y, narrow = results
    threads = threads_for(x.numel() + y.numel())
    launch(kernels.low_rank, threads, _rows(y), narrow, _rows(base), _rows(x), with_rows(a), with_rows(b.T), scale)


def _new_gradients(
    dy: Tensor, x: Any, a: Tensor, b: Tensor, narrow: Any, scale: float, x_dtype: torch.dtype, wanted: list[bool]
) -> Gradients:
    wants_x, wants_a, wants_b = wanted
    _expect_rows("dy", dy)
    *leading, outputs = dy.shape
    expect("a", a, "RI", dy, _FLOAT32)
    rank, inputs = a.shape
    expect("b", b, (outputs, rank), dy, _FLOAT32)
    expect("x", x, (*leading, inputs), dy)
    expect("narrow", narrow, (math.prod(leading), rank), dy, _FLOAT32)
    required("x", x, wants_a)
    required("narrow", narrow, wants_b)
    dx = dy.new_empty(*leading, inputs, dtype=x_dtype) if wants_x else None
    expect("x_dtype", dx)
    return [dx, a.new_empty(a.shape) if wants_a else None, b.new_empty(b.shape) if wants_b else None]


def _fill_gradients(
    gradients: Gradients, dy: Tensor, x: Any, a: Tensor, b: Tensor, narrow: Any, scale: float, x_dtype: torch.dtype
) -> None:
    dx, da, db = gradients
    dy = _rows(dy)
    count, outputs = dy.shape
    rank, inputs = a.shape
    threads = threads_for(count * (inputs + outputs))
    if db is not None:
        transposed = b.new_empty(rank, outputs)
        launch(kernels.low_rank_factor_backward, threads, transposed, with_rows(narrow), dy)
        db.copy_(transposed.T)
    if dx is not None or da is not None:
        dnarrow = a.new_empty(count, rank)
        launch(kernels.low_rank, threads, _rows(dx), dnarrow, None, dy, with_rows(b.T), with_rows(a), scale)
    if da is not None:
        launch(kernels.low_rank_factor_backward, threads, da, dnarrow, _rows(x))


def _save(
    ctx: Any, results: tuple[Tensor, Tensor], base: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float
) -> None:
    # The narrow rows keep their link to x and a, so that a second derivative through them is refused, and not dropped.
    narrow = results[1]
    ctx.save_for_backward(x if a.requires_grad else None, a, b, narrow if b.requires_grad else None)
    ctx.scale = scale
    ctx.x_dtype = x.dtype


def _gradients(ctx: Any, dy: Tensor, dnarrow: Tensor) -> Gradients:
    """`low_rank` hands out no narrow rows, so their gradient is zero."""
    wants_base, *wanted = ctx.needs_input_grad[:4]
    return [dy if wants_base else None, *_backward(dy, *ctx.saved_tensors, ctx.scale, ctx.x_dtype, wanted)]


_LOW_RANK = define(
    "low_rank(Tensor base, Tensor x, Tensor a, Tensor b, float scale) -> (Tensor, Tensor)", _new_outputs, _fill_outputs
)
_backward = define_backward(
    "low_rank_backward(Tensor dy, Tensor? x, Tensor a, Tensor b, Tensor? narrow, float scale, ScalarType x_dtype,"
    " bool[3] wanted) -> Tensor[]",
    _new_gradients,
    _fill_gradients,
)
differentiate(_LOW_RANK, _save, _gradients)
