"""A LoRA adapter's whole update of a layer's output. It has no GPU kernels."""

import math
from collections.abc import Iterator
from functools import wraps

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops import low_rank as kernels
from tensorlift.pytorch.ops.checks import expect, expect_rows, given, required
from tensorlift.pytorch.ops.launch import T, as_matrix, launch, threads_for, with_rows
from tensorlift.pytorch.ops.registry import Gradients, Wanted, define, define_backward, differentiate

_FLOAT32 = [torch.float32]


def low_rank(base: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float = 1.0) -> Tensor:
    """base [..., O] + scale·x [..., I]·a [R, I]ᵀ·b [O, R]ᵀ, rounded once to base's type. The factors are float32."""
    given(base=base, x=x, a=a, b=b)
    y, _ = _low_rank(base, x, a, b, scale)
    return y


def _rows(x: T) -> T:
    return with_rows(as_matrix(x))


@define
def _low_rank(base: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float) -> Iterator[tuple[Tensor, Tensor]]:
    """The result, and the narrow rows scale·x·aᵀ, from which b's gradient follows."""
    expect_rows("base", base)
    *leading, outputs = base.shape
    expect("x", x, (*leading, "I"), base)
    expect("a", a, ("R", x.shape[-1]), base, _FLOAT32)
    expect("b", b, (outputs, a.shape[0]), base, _FLOAT32)
    y, narrow = base.new_empty(base.shape), a.new_empty(math.prod(leading), a.shape[0])
    yield y, narrow
    threads, factors = threads_for(x.numel() + y.numel()), dict(down=with_rows(a), up=with_rows(b.T), scale=scale)
    launch(kernels.low_rank, threads, y=_rows(y), narrow=narrow, base=_rows(base), x=_rows(x), **factors)


@define_backward("x", "a", "b")
def _low_rank_backward(
    dy: Tensor,
    x: Tensor | None,
    a: Tensor,
    b: Tensor,
    narrow: Tensor | None,
    scale: float,
    x_dtype: torch.dtype,
    wanted: Wanted,
) -> Iterator[Gradients]:
    expect_rows("dy", dy)
    *leading, outputs = dy.shape
    expect("a", a, "RI", dy, _FLOAT32)
    (rank, inputs), count = a.shape, math.prod(leading)
    expect("b", b, (outputs, rank), dy, _FLOAT32)
    expect("x", x, (*leading, inputs), dy)
    expect("narrow", narrow, (count, rank), dy, _FLOAT32)
    required("x", x, "a" in wanted)
    required("narrow", narrow, "b" in wanted)
    expect("x_dtype", dx := dy.new_empty(*leading, inputs, dtype=x_dtype) if "x" in wanted else None)
    da = a.new_empty(a.shape) if "a" in wanted else None
    db = b.new_empty(b.shape) if "b" in wanted else None
    yield dict(x=dx, a=da, b=db)
    dy, threads = _rows(dy), threads_for(count * (inputs + outputs))
    if db is not None:
        transposed = b.new_empty(rank, outputs)
        launch(kernels.low_rank_factor_backward, threads, dfactor=transposed, narrow=with_rows(narrow), wide=dy)
        db.copy_(transposed.T)
    if dx is not None or da is not None:
        dnarrow, exchanged = a.new_empty(count, rank), dict(down=with_rows(b.T), up=with_rows(a), scale=scale)
        launch(kernels.low_rank, threads, y=_rows(dx), narrow=dnarrow, base=None, x=dy, **exchanged)
    if da is not None:
        launch(kernels.low_rank_factor_backward, threads, dfactor=da, narrow=dnarrow, wide=_rows(x))


@wraps(_low_rank_backward)
def _gradients(dy: Tensor, wanted: Wanted, **saved: object) -> Gradients:
    """`low_rank` hands out no narrow rows, so their gradient is zero."""
    return dict(_low_rank_backward(dy=dy, wanted=wanted, **saved), base=dy if "base" in wanted else None)


# The narrow rows keep their link to x and a, so that a second derivative through them is refused, and not dropped.
differentiate(
    _low_rank, _gradients, ["y", "narrow"], only_for=dict(x=["a"], narrow=["b"]), derive=lambda x: dict(x_dtype=x.dtype)
)
