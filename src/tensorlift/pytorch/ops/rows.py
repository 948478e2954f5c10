"""SwiGLU, the norms and softmax. Results are laid out like the first argument, as PyTorch's own would be."""

from collections.abc import Iterator
from numbers import Integral

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops.rows import row_op
from tensorlift.errors import BadTypeError, BadValueError
from tensorlift.plan import rows as formulas
from tensorlift.plan.formula import Outputs
from tensorlift.pytorch.ops.checks import expect, expect_rows, given, number, required
from tensorlift.pytorch.ops.devices import uses_gpu
from tensorlift.pytorch.ops.launch import launch, threads_for, with_rows
from tensorlift.pytorch.ops.registry import Gradients, Wanted, define, define_backward, differentiate

# The programs that each sum a share of a weight's gradient.
_GPU_SHARES = 128


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate)·up, for two tensors of one shape and type."""
    given(gate=gate, up=up)
    return _swiglu(gate, up)


def l2norm(x: Tensor, eps: float = 1e-6, heads: int = 1) -> Tensor:
    """x/√(Σx² + eps), over each of `heads` equal parts of the last axis."""
    given(x=x)
    if not isinstance(heads, Integral):
        raise BadTypeError(f"`heads` must be an integer, not {type(heads).__name__}")
    return _l2norm(x, number("eps", eps, least=0), int(heads))


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    """x/√(mean(x²) + eps) over the last axis, times (offset + weight) if there is a weight. It has x's type."""
    given(["weight"], x=x, weight=weight)
    return _rms_norm(x, weight, number("eps", eps, least=0), number("offset", offset))


def softmax(x: Tensor) -> Tensor:
    """exp(x − max)/Σ over the last axis."""
    given(x=x)
    return _softmax(x)


def _launch_rows(
    outputs: Outputs, tensors: dict[str, Tensor | None], heads: int = 1, threads: int = 0, **for_all_rows: object
) -> None:
    """Shows the kernel tensors of one shape as [rows, cols], with rows in the order of the first one's memory."""
    like = next(x for x in tensors.values() if x is not None)
    if not (elements := like.numel()):
        return
    cols, is_permuted = like.shape[-1] // heads if like.dim() else 1, not like.is_contiguous()
    if is_permuted:
        order = [*sorted(range(like.dim() - 1), key=like.stride, reverse=True), -1]
        tensors = {name: x.permute(order) for name, x in tensors.items() if x is not None}
    rows = {name: with_rows(x.reshape(-1, cols)) for name, x in tensors.items() if x is not None}
    launch(row_op, threads or threads_for(elements), outputs=outputs, **rows, **for_all_rows)
    for name in outputs.formulas if is_permuted else ():
        if (result := tensors.get(name)) is not None and rows[name].data_ptr() != result.data_ptr():
            result.copy_(rows[name].view(result.shape))


@define
def _swiglu(gate: Tensor, up: Tensor) -> Iterator[Tensor]:
    expect("gate", gate)
    expect("up", up, gate.shape, gate, [gate.dtype])
    yield (y := torch.empty_like(gate))
    _launch_rows(formulas.SWIGLU_FORWARD, dict(y=y, gate=gate, up=up))


@define_backward("gate", "up")
def swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor | None, wanted: Wanted) -> Iterator[Gradients]:
    expect("gate", gate)
    expect("dy", dy, gate.shape, gate)
    expect("up", up, gate.shape, gate)
    required("up", up, "gate" in wanted)
    yield (d := {name: torch.empty_like(gate) for name in wanted})
    _launch_rows(formulas.SWIGLU_BACKWARD, dict(dgate=d.get("gate"), dup=d.get("up"), dy=dy, gate=gate, up=up))


@define
def joined_swiglu_backward(dy: Tensor, gate: Tensor, up: Tensor) -> Iterator[Tensor]:
    """For a gate and an up that are the halves of one projection."""
    expect("gate", gate, "NI")
    expect("dy", dy, gate.shape, gate)
    expect("up", up, gate.shape, gate)
    yield (joined := gate.new_empty(gate.shape[0], 2 * gate.shape[1]))
    dgate, dup = joined.tensor_split(2, 1)
    _launch_rows(formulas.SWIGLU_BACKWARD, dict(dgate=dgate, dup=dup, dy=dy, gate=gate, up=up))


def _check_l2norm(x: Tensor, heads: int) -> None:
    expect_rows("x", x)
    if heads < 1 or x.shape[-1] % heads:
        raise BadValueError(f"`heads` must divide the {x.shape[-1]} elements of x's last axis, and is {heads}")


@define
def _l2norm(x: Tensor, eps: float, heads: int) -> Iterator[Tensor]:
    _check_l2norm(x, heads)
    yield (y := torch.empty_like(x))
    _launch_rows(formulas.L2_NORM_FORWARD, dict(y=y, x=x), heads=heads, eps=eps)


@define_backward("x")
def _l2norm_backward(dy: Tensor, x: Tensor, eps: float, heads: int, wanted: Wanted) -> Iterator[Gradients]:
    _check_l2norm(x, heads)
    expect("dy", dy, x.shape, x)
    yield dict(x=(dx := torch.empty_like(x)))
    _launch_rows(formulas.L2_NORM_BACKWARD, dict(dx=dx, dy=dy, x=x), heads=heads, eps=eps)


@define
def _rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Iterator[Tensor]:
    expect_rows("x", x)
    expect("weight", weight, x.shape[-1:], x)
    yield (y := torch.empty_like(x))
    outputs = formulas.RMS_NORM_FORWARD if weight is None else formulas.WEIGHTED_RMS_NORM_FORWARD
    _launch_rows(outputs, dict(y=y, x=x), weight=with_rows(weight), eps=eps, offset=offset)


@define_backward("x", "weight")
def _rms_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor | None, eps: float, offset: float, wanted: Wanted
) -> Iterator[Gradients]:
    """The weight's gradient is float32, which autograd rounds to the weight's type."""
    expect_rows("x", x)
    expect("weight", weight, x.shape[-1:], x)
    expect("dy", dy, x.shape, x)
    dx = torch.empty_like(x) if "x" in wanted else None
    dweight = x.new_empty(x.shape[-1], dtype=torch.float32) if "weight" in wanted else None
    yield dict(x=dx, weight=dweight)
    outputs = formulas.RMS_NORM_BACKWARD if weight is None else formulas.WEIGHTED_RMS_NORM_BACKWARD
    threads = _GPU_SHARES if uses_gpu(x) else threads_for(x.numel())
    shares = None if dweight is None else dweight.new_zeros(threads, len(dweight))
    rows = dict(dx=dx, dy=dy, x=x)
    _launch_rows(outputs, rows, threads=threads, dweight=shares, weight=with_rows(weight), eps=eps, offset=offset)
    if shares is not None:
        torch.sum(shares, 0, out=dweight)


@define
def _softmax(x: Tensor) -> Iterator[Tensor]:
    expect_rows("x", x)
    yield (y := torch.empty_like(x))
    _launch_rows(formulas.SOFTMAX_FORWARD, dict(y=y, x=x))


@define_backward("x")
def _softmax_backward(dy: Tensor, y: Tensor, wanted: Wanted) -> Iterator[Gradients]:
    expect_rows("y", y)
    expect("dy", dy, y.shape, y)
    yield dict(x=(dx := torch.empty_like(y)))
    _launch_rows(formulas.SOFTMAX_BACKWARD, dict(dx=dx, dy=dy, y=y))


differentiate(_swiglu, swiglu_backward, only_for=dict(up=["gate"]))
differentiate(_l2norm, _l2norm_backward)
differentiate(_rms_norm, _rms_norm_backward, only_for=dict(weight=["x"]))
differentiate(_softmax, _softmax_backward)
