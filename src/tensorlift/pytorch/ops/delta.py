"""The gated delta rule."""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops import delta as kernels
from tensorlift.backends.cpu.ops.delta_backward import gated_delta_backward, replay_floats
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import INTEGERS, expect, given, number, required
from tensorlift.pytorch.ops.devices import gpu_kernels, uses_gpu
from tensorlift.pytorch.ops.launch import launch, target, threads_for, with_rows
from tensorlift.pytorch.ops.memory import prepare_memory
from tensorlift.pytorch.ops.registry import Gradients, define, define_backward, differentiate

# Each thread holds a few matrices of this size squared. Models have 256 at the most.
MOST_HEAD_SIZE = 1024


def gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Per token and value head: S ← eᵍ·S, then S ← S + beta·k·(v − Sᵀk)ᵀ, then out = scale·Sᵀq.

    q and k are [B, T, Hk, Dk], v and out [B, T, Hv, Dv], g and beta [B, T, Hv], and the states [N, Hv, Dk, Dv].
    `scale` defaults to 1/√Dk. N is B, unless `cu_seqlens` [N + 1] cuts a batch of one row into sequences.
    The final state is float32, or None if it was not asked for.
    """
    optional = {"initial_state": initial_state, "cu_seqlens": cu_seqlens}
    given(list(optional), q=q, k=k, v=v, g=g, beta=beta, **optional)
    options = None if scale is None else number("scale", scale), bool(use_qk_l2norm_in_kernel)
    out, state = _DELTA(q, k, v, g, beta, initial_state, cu_seqlens, *options, bool(output_final_state))
    return out, state if output_final_state else None


class _Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor | None
    g: Tensor
    beta: Tensor
    initial_state: Tensor | None
    cu_seqlens: Tensor | None

    def checked_state_shape(self, name: str, values: Tensor) -> tuple[int, ...]:
        """`values` is v, or something of its shape."""
        q = self.q
        expect("q", q, ("B", "T", "Hk", "Dk"))
        batch, tokens, key_heads, key_size = q.shape
        expect("k", self.k, q.shape, q, [q.dtype])
        expect(name, values, (batch, tokens, "Hv", "Dv"), q, [q.dtype])
        heads, value_size = values.shape[2:]
        if heads % key_heads if key_heads else heads:
            raise BadValueError(f"`{name}` must have a multiple of the {key_heads} key heads, not {heads}")
        for label, size in (("q", key_size), (name, value_size)):
            if not 1 <= size <= MOST_HEAD_SIZE:
                raise BadValueError(f"`{label}` must have heads of 1 to {MOST_HEAD_SIZE} elements, not {size}")
        expect("v", self.v, values.shape, q)
        expect("g", self.g, (batch, tokens, heads), q)
        expect("beta", self.beta, (batch, tokens, heads), q)
        expect("cu_seqlens", self.cu_seqlens, ["N + 1"], q, INTEGERS)
        if self.cu_seqlens is not None and (batch != 1 or not self.cu_seqlens.shape[0]):
            raise BadValueError("`cu_seqlens` needs a batch of one row, and at least one entry")
        shape = batch if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1, heads, key_size, value_size
        expect("initial_state", self.initial_state, shape, q)
        return shape

    def prepared(self) -> tuple["_Operands", int]:
        """As the kernels want them, and the longest sequence's tokens."""
        longest, bounds = self.q.shape[1], None
        if self.cu_seqlens is not None:
            ends = self.cu_seqlens.tolist()
            lengths = [end - start for start, end in pairwise(ends)]
            if ends[0] != 0 or ends[-1] != longest or min(lengths, default=0) < 0:
                raise BadValueError(f"`cu_seqlens` must rise from 0 to the {longest} tokens")
            longest, bounds = max(lengths, default=0), self.cu_seqlens.new_tensor(ends, dtype=torch.int64)
        q, k, v, initial = map(with_rows, (self.q, self.k, self.v, self.initial_state))
        return _Operands(q, k, v, self.g, self.beta, initial, bounds), longest


def _plan(q: Tensor, values: Tensor, scale: float | None, normalises: bool) -> tuple[int, kernels.DeltaShape, float]:
    shape = kernels.DeltaShape(q.shape[3], values.shape[3], normalises)
    return threads_for(values.numel() * shape.key_size), shape, shape.key_size**-0.5 if scale is None else scale


def _new_outputs(*arguments: Any) -> tuple[Tensor, Tensor]:
    *tensors, _, _, output_final_state = arguments
    v = tensors[2]
    shape = _Operands(*tensors).checked_state_shape("v", v)
    return v.new_empty(v.shape), v.new_empty(shape if output_final_state else 0, dtype=torch.float32)


def _fill_outputs(results: tuple[Tensor, Tensor], *arguments: Any) -> None:
    (out, final), (*tensors, scale, normalises, output_final_state) = results, arguments
    operands, longest = _Operands(*tensors).prepared()
    threads, shape, scale = _plan(operands.q, out, scale, normalises)
    kept = final if output_final_state else None
    if uses_gpu(out):
        return gpu_kernels().gated_delta(shape, longest, out, kept, scale, *operands)
    launch(kernels.gated_delta, threads, shape, out, kept, scale, *operands)


def _replays(wanted: list[bool]) -> bool:
    """The gradients of v and of the initial state depend on neither of them."""
    q, k, _, g, beta, _ = wanted
    return q or k or g or beta


def _new_gradients(dy: Tensor, dfinal: Tensor | None, *arguments: Any) -> Gradients:
    *tensors, _, _, wanted = arguments
    operands = _Operands(*tensors)
    shape = operands.checked_state_shape("dy", dy)
    expect("dfinal", dfinal, shape, dy)
    required("v", operands.v, _replays(wanted))
    likes = operands.q, operands.k, dy, operands.g, operands.beta
    gradients = [x.new_empty(x.shape) if needed else None for x, needed in zip(likes, wanted[:5], strict=True)]
    return [*gradients, dy.new_empty(shape, dtype=torch.float32) if wanted[5] else None]


def _fill_gradients(gradients: Gradients, dy: Tensor, dfinal: Tensor | None, *arguments: Any) -> None:
    *tensors, scale, normalises = arguments
    operands, longest = _Operands(*tensors).prepared()
    threads, shape, scale = _plan(operands.q, dy, scale, normalises)
    replays = None
    if _replays([x is not None for x in gradients]) and not uses_gpu(dy):
        room = threads, -(-longest // kernels.CHUNK), replay_floats(shape, target().lanes)
        replays = dy.new_empty(room, dtype=torch.float32)
        prepare_memory(replays)
    written, grouped = list(gradients), dy.shape[2] != operands.q.shape[2]
    if grouped:
        per_head = *dy.shape[:3], shape.key_size
        written[:2] = [None if x is None else x.new_empty(per_head, dtype=torch.float32) for x in gradients[:2]]
    shared = with_rows(dy), with_rows(dfinal), scale, *written, *operands
    if uses_gpu(dy):
        gpu_kernels().gated_delta_backward(shape, longest, *shared)
    else:
        launch(gated_delta_backward, threads, shape, replays, *shared)
    for total, parts in zip(gradients[:2], written[:2], strict=True):
        if grouped and total is not None and parts is not None:
            total.copy_(parts.unflatten(2, (total.shape[2], dy.shape[2] // total.shape[2])).sum(3))


def _save(ctx: Any, results: tuple[Tensor, Tensor], *arguments: Any) -> None:
    *tensors, ctx.scale, ctx.normalises, ctx.output_final_state = arguments
    operands = _Operands(*tensors)
    if not _replays(list(ctx.needs_input_grad[:6])):
        operands = operands._replace(v=None, initial_state=None)
    ctx.save_for_backward(*operands)
    ctx.set_materialize_grads(False)
    ctx.value_shape = results[0].shape


def _gradients(ctx: Any, dy: Tensor | None, dfinal: Tensor | None) -> Gradients:
    operands = _Operands(*ctx.saved_tensors)
    dy = operands.q.new_zeros(ctx.value_shape) if dy is None else dy
    dfinal = dfinal if ctx.output_final_state else None
    return _backward(dy, dfinal, *operands, ctx.scale, ctx.normalises, ctx.needs_input_grad[:6])


_DELTA = define(
    "gated_delta(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state, Tensor? cu_seqlens,"
    " float? scale, bool normalises, bool output_final_state) -> (Tensor, Tensor)",
    _new_outputs,
    _fill_outputs,
)
_backward = define_backward(
    "gated_delta_backward(Tensor dy, Tensor? dfinal, Tensor q, Tensor k, Tensor? v, Tensor g, Tensor beta,"
    " Tensor? initial_state, Tensor? cu_seqlens, float? scale, bool normalises, bool[6] wanted) -> Tensor[]",
    _new_gradients,
    _fill_gradients,
)
differentiate(_DELTA, _save, _gradients)
