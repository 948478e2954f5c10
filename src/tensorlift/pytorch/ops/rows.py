"""SwiGLU, the norms and softmax. Results are laid out like the first argument, as PyTorch's own would be."""

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops import rows as kernels
from tensorlift.errors import BadTypeError, BadValueError
from tensorlift.pytorch.ops.checks import expect, given, number, required
from tensorlift.pytorch.ops.devices import uses_gpu
from tensorlift.pytorch.ops.launch import launch, threads_for
from tensorlift.pytorch.ops.registry import Gradients, define, define_backward, differentiate

# The programs that each sum a share of a weight's gradient.
_GPU_SHARES = 128


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """silu(gate)·up, for two tensors of one shape and type."""
    given(gate=gate, up=up)
    return _SWIGLU(gate, up)


def l2norm(x: Tensor, eps: float = 1e-6, heads: int = 1) -> Tensor:
    """x/√(Σx² + eps), over each of `heads` equal parts of the last axis."""
    given(x=x)
    if not isinstance(heads, Integral):
        raise BadTypeError(f"`heads` must be an integer, not {type(heads).__name__}")
    return _L2NORM(x, number("eps", eps, least=0), int(heads))


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-6, offset: float = 0.0) -> Tensor:
    """x/√(mean(x²) + eps) over the last axis, times (offset + weight) if there is a weight. It has x's type."""
    given(["weight"], x=x, weight=weight)
    return _RMS_NORM(x, weight, number("eps", eps, least=0), number("offset", offset))


def softmax(x: Tensor) -> Tensor:
    """exp(x − max)/Σ over the last axis."""
    given(x=x)
    return _SOFTMAX(x)


def _launch_rows(
    emit: Callable[..., None],
    results: Sequence[Tensor | None],
    inputs: Sequence[Tensor | None],
    *others: Any,
    heads: int = 1,
    threads: int = 0,
) -> None:
    """Shows the kernel tensors of one shape as [rows, cols], with rows in the order of the results' memory."""
    like = next(x for x in (*results, *inputs) if x is not None)
    if not like.numel():
        return
    cols, order = like.shape[-1] // heads if like.dim() else 1, None
    if not like.is_contiguous():
        order = [*sorted(range(like.dim() - 1), key=like.stride, reverse=True), -1]

    def as_rows(x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        rows = (x.permute(order) if order else x).reshape(-1, cols)
        return rows if rows.stride(1) == 1 else rows.contiguous()

    written = [as_rows(x) for x in results]
    launch(emit, threads or threads_for(like.numel()), *written, *map(as_rows, inputs), *others)
    for result, rows in zip(results, written, strict=True):
        if order and result is not None and rows is not None and rows.data_ptr() != result.data_ptr():
            result.permute(order).copy_(rows.view(result.permute(order).shape))


def _like_rows(name: str, x: Tensor) -> None:
    expect(name, x)
    if not x.dim():
        raise BadValueError(f"`{name}` must have at least one axis")


def _new_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    expect("gate", gate)
    expect("up", up, gate.shape, gate, [gate.dtype])
    return torch.empty_like(gate)


def _new_swiglu_gradients(dy: Tensor, gate: Tensor, up: Tensor | None, wanted: list[bool]) -> Gradients:
    expect("gate", gate)
    expect("dy", dy, gate.shape, gate)
    expect("up", up, gate.shape, gate)
    required("up", up, wanted[0])
    return [torch.empty_like(gate) if wanted[n] else None for n in range(2)]


def _new_joined_gradient(dy: Tensor, gate: Tensor, up: Tensor) -> Tensor:
    """For a gate and an up that are the halves of one projection."""
    expect("gate", gate, "NI")
    expect("dy", dy, gate.shape, gate)
    expect("up", up, gate.shape, gate)
    return gate.new_empty(gate.shape[0], 2 * gate.shape[1])


_SWIGLU = define(
    "swiglu(Tensor gate, Tensor up) -> Tensor",
    _new_swiglu,
    lambda y, *inputs: _launch_rows(kernels.swiglu, [y], inputs),
)
swiglu_backward = define_backward(
    "swiglu_backward(Tensor dy, Tensor gate, Tensor? up, bool[2] wanted) -> Tensor[]",
    _new_swiglu_gradients,
    lambda gradients, *inputs: _launch_rows(kernels.swiglu_backward, gradients, inputs),
)
joined_swiglu_backward = define(
    "joined_swiglu_backward(Tensor dy, Tensor gate, Tensor up) -> Tensor",
    _new_joined_gradient,
    lambda joined, *inputs: _launch_rows(kernels.swiglu_backward, joined.tensor_split(2, 1), inputs),
)
differentiate(
    _SWIGLU,
    lambda ctx, y, gate, up: ctx.save_for_backward(gate, up if gate.requires_grad else None),
    lambda ctx, dy: swiglu_backward(dy, *ctx.saved_tensors, ctx.needs_input_grad),
)


def _new_l2norm(x: Tensor, eps: float, heads: int) -> Tensor:
    _like_rows("x", x)
    if heads < 1 or x.shape[-1] % heads:
        raise BadValueError(f"`heads` must divide the {x.shape[-1]} elements of x's last axis, and is {heads}")
    return torch.empty_like(x)


def _new_l2norm_gradients(dy: Tensor, x: Tensor, eps: float, heads: int, wanted: list[bool]) -> Gradients:
    expect("dy", dy, x.shape, x)
    return [_new_l2norm(x, eps, heads)]


def _save_l2norm(ctx: Any, y: Tensor, x: Tensor, *options: Any) -> None:
    ctx.save_for_backward(x)
    ctx.options = options


_L2NORM = define(
    "l2norm(Tensor x, float eps, int heads) -> Tensor",
    _new_l2norm,
    lambda y, x, eps, heads: _launch_rows(kernels.norm, [y], [x], None, 1.0, eps, 0.0, heads=heads),
)
_l2norm_backward = define_backward(
    "l2norm_backward(Tensor dy, Tensor x, float eps, int heads, bool[1] wanted) -> Tensor[]",
    _new_l2norm_gradients,
    lambda dx, dy, x, eps, heads: _launch_rows(
        kernels.norm_backward, dx, [dy, x], None, None, 1.0, eps, 0.0, heads=heads
    ),
)
differentiate(_L2NORM, _save_l2norm, lambda ctx, dy: _l2norm_backward(dy, *ctx.saved_tensors, *ctx.options, [True]))


def _check_rms_norm(x: Tensor, weight: Tensor | None) -> None:
    _like_rows("x", x)
    expect("weight", weight, x.shape[-1:], x)


def _new_rms_norm(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    _check_rms_norm(x, weight)
    return torch.empty_like(x)


def _new_rms_norm_gradients(
    dy: Tensor, x: Tensor, weight: Tensor | None, eps: float, offset: float, wanted: list[bool]
) -> Gradients:
    """The weight's gradient is float32, which autograd rounds to the weight's type."""
    _check_rms_norm(x, weight)
    expect("dy", dy, x.shape, x)
    return [
        torch.empty_like(x) if wanted[0] else None,
        x.new_empty(x.shape[-1], dtype=torch.float32) if wanted[1] else None,
    ]


def _rms_constants(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> tuple[Any, ...]:
    return weight if weight is None else weight.contiguous(), 1 / max(1, x.shape[-1]), eps, offset


def _fill_rms_norm_gradients(gradients: Gradients, dy: Tensor, x: Tensor, *others: Any) -> None:
    (dx, dweight), threads = gradients, _GPU_SHARES if uses_gpu(x) else threads_for(x.numel())
    shares = None if dweight is None else dweight.new_zeros(threads, len(dweight))
    _launch_rows(kernels.norm_backward, [dx], [dy, x], shares, *_rms_constants(x, *others), threads=threads)
    if shares is not None:
        torch.sum(shares, 0, out=dweight)


def _save_rms_norm(ctx: Any, y: Tensor, x: Tensor, weight: Tensor | None, *options: float) -> None:
    ctx.save_for_backward(x, weight if x.requires_grad else None)
    ctx.options = options


_RMS_NORM = define(
    "rms_norm(Tensor x, Tensor? weight, float eps, float offset) -> Tensor",
    _new_rms_norm,
    lambda y, x, *others: _launch_rows(kernels.norm, [y], [x], *_rms_constants(x, *others)),
)
_rms_norm_backward = define_backward(
    "rms_norm_backward(Tensor dy, Tensor x, Tensor? weight, float eps, float offset, bool[2] wanted) -> Tensor[]",
    _new_rms_norm_gradients,
    _fill_rms_norm_gradients,
)
differentiate(
    _RMS_NORM,
    _save_rms_norm,
    lambda ctx, dy: _rms_norm_backward(dy, *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[:2]),
)


def _new_softmax(x: Tensor) -> Tensor:
    _like_rows("x", x)
    return torch.empty_like(x)


def _new_softmax_gradients(dy: Tensor, y: Tensor, wanted: list[bool]) -> Gradients:
    expect("dy", dy, y.shape, y)
    return [_new_softmax(y)]


_SOFTMAX = define("softmax(Tensor x) -> Tensor", _new_softmax, lambda y, x: _launch_rows(kernels.softmax, [y], [x]))
_softmax_backward = define_backward(
    "softmax_backward(Tensor dy, Tensor y, bool[1] wanted) -> Tensor[]",
    _new_softmax_gradients,
    lambda dx, *inputs: _launch_rows(kernels.softmax_backward, dx, inputs),
)
differentiate(
    _SOFTMAX,
    lambda ctx, y, x: ctx.save_for_backward(y),
    lambda ctx, dy: _softmax_backward(dy, *ctx.saved_tensors, [True]),
)
