"""Linear layers on the CPU, for the types in which PyTorch's own are slow there."""

from collections.abc import Iterator

from torch import Tensor

from tensorlift.arithmetic import ceil_div, round_up
from tensorlift.backends.cpu.ops import matmul as kernels
from tensorlift.pytorch.ops.checks import expect, expect_rows, given
from tensorlift.pytorch.ops.launch import as_matrix, launch, threads_for, with_rows
from tensorlift.pytorch.ops.registry import Gradients, Wanted, define, differentiate


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """y [..., O] = x [..., I]·weight [O, I]ᵀ + bias [O], all of one type."""
    given(["bias"], x=x, weight=weight, bias=bias)
    return _linear(x, weight, bias)


@define
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Iterator[Tensor]:
    expect_rows("x", x)
    expect("weight", weight, ("O", x.shape[-1]), x, [x.dtype])
    expect("bias", bias, weight.shape[:1], x, [x.dtype])
    yield (y := x.new_empty(*x.shape[:-1], weight.shape[0]))
    a, b = (factor if 1 in factor.stride() else factor.contiguous() for factor in (as_matrix(x), weight))
    threads, rows, cols = threads_for(y.numel() * a.shape[1] // 16), a.shape[0], b.shape[0]
    # Tall blocks pack the least, and short ones keep every thread busy.
    down = max(1, ceil_div(rows, kernels.BLOCK_ROWS), threads // max(1, ceil_div(cols, kernels.BLOCK_COLS)))
    height = round_up(max(1, ceil_div(rows, down)), kernels.STRIP_ROWS)
    layouts = dict(a_along_depth=a.stride(1) == 1, b_along_depth=b.stride(1) == 1)
    launch(kernels.matmul, threads, y=as_matrix(y), a=a, b=b, bias=with_rows(bias), height=height, **layouts)


def _gradients(dy: Tensor, x: Tensor, weight: Tensor, wanted: Wanted) -> Gradients:
    """The kernel reads a transposed factor where it lies, so both products are the op itself."""
    return dict(
        x=_linear(dy, weight.T, None) if "x" in wanted else None,
        weight=_linear(as_matrix(dy).T, as_matrix(x).T, None) if "weight" in wanted else None,
        bias=as_matrix(dy).sum(0) if "bias" in wanted else None,
    )


differentiate(_linear, _gradients, only_for=dict(x=["weight"], weight=["x"]))
