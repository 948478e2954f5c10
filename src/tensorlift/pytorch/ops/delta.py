"""The gated delta rule."""

from collections.abc import Iterator
from functools import wraps
from itertools import pairwise

import torch
from torch import Tensor

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.cpu.ops import delta as kernels
from tensorlift.backends.cpu.ops.delta_backward import gated_delta_backward, replay_floats
from tensorlift.backends.op_records import DeltaOperands, DeltaShape
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import INTEGERS, expect, given, number, required
from tensorlift.pytorch.ops.devices import gpu_kernels, uses_gpu
from tensorlift.pytorch.ops.launch import launch, target, threads_for, with_rows
from tensorlift.pytorch.ops.memory import prepare_memory
from tensorlift.pytorch.ops.registry import Gradients, Wanted, define, define_backward, differentiate

# Each thread holds a few matrices of this size squared. Models have 256 at the most.
MOST_HEAD_SIZE = 1024
# These gradients need the states replayed. Those of v and of the initial state depend on neither of the two.
_REPLAYED = {"q", "k", "g", "beta"}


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
    scale, normalises = None if scale is None else number("scale", scale), bool(use_qk_l2norm_in_kernel)
    out, state = _gated_delta(q, k, v, g, beta, initial_state, cu_seqlens, scale, normalises, bool(output_final_state))
    return out, state if output_final_state else None


def _checked_state_shape(x: DeltaOperands[Tensor], name: str, values: Tensor) -> tuple[int, ...]:
    """`values` is v, or something of its shape."""
    q = x.q
    expect("q", q, ("B", "T", "Hk", "Dk"))
    batch, tokens, key_heads, key_size = q.shape
    expect("k", x.k, q.shape, q, [q.dtype])
    expect(name, values, (batch, tokens, "Hv", "Dv"), q, [q.dtype])
    heads, value_size = values.shape[2:]
    if heads % key_heads if key_heads else heads:
        raise BadValueError(f"`{name}` must have a multiple of the {key_heads} key heads, not {heads}")
    for label, size in (("q", key_size), (name, value_size)):
        if not 1 <= size <= MOST_HEAD_SIZE:
            raise BadValueError(f"`{label}` must have heads of 1 to {MOST_HEAD_SIZE} elements, not {size}")
    expect("v", x.v, values.shape, q)
    expect("g", x.g, (batch, tokens, heads), q)
    expect("beta", x.beta, (batch, tokens, heads), q)
    expect("cu_seqlens", x.cu_seqlens, ["N + 1"], q, INTEGERS)
    if x.cu_seqlens is not None and (batch != 1 or not x.cu_seqlens.shape[0]):
        raise BadValueError("`cu_seqlens` needs a batch of one row, and at least one entry")
    shape = batch if x.cu_seqlens is None else x.cu_seqlens.shape[0] - 1, heads, key_size, value_size
    expect("initial_state", x.initial_state, shape, q)
    return shape


def _prepared(x: DeltaOperands[Tensor]) -> tuple[DeltaOperands[Tensor], int]:
    """As the kernels want them, and the longest sequence's tokens."""
    longest, bounds = x.q.shape[1], None
    if x.cu_seqlens is not None:
        ends = x.cu_seqlens.tolist()
        lengths = [end - start for start, end in pairwise(ends)]
        if ends[0] != 0 or ends[-1] != longest or min(lengths, default=0) < 0:
            raise BadValueError(f"`cu_seqlens` must rise from 0 to the {longest} tokens")
        longest, bounds = max(lengths, default=0), x.cu_seqlens.new_tensor(ends, dtype=torch.int64)
    q, k, v, initial_state = with_rows(x.q), with_rows(x.k), with_rows(x.v), with_rows(x.initial_state)
    return DeltaOperands(q, k, v, x.g, x.beta, initial_state, bounds), longest


def _plan(q: Tensor, values: Tensor, scale: float | None, normalises: bool) -> tuple[int, DeltaShape, float]:
    shape = DeltaShape(q.shape[3], values.shape[3], normalises)
    return threads_for(values.numel() * shape.key_size), shape, shape.key_size**-0.5 if scale is None else scale


@define
def _gated_delta(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    normalises: bool,
    output_final_state: bool,
) -> Iterator[tuple[Tensor, Tensor]]:
    operands = DeltaOperands(q, k, v, g, beta, initial_state, cu_seqlens)
    states = _checked_state_shape(operands, "v", v)
    y, final = v.new_empty(v.shape), v.new_empty(states if output_final_state else 0, dtype=torch.float32)
    yield y, final
    operands, longest = _prepared(operands)
    threads, shape, scale = _plan(q, v, scale, normalises)
    arguments = dict(shape=shape, y=y, final=final if output_final_state else None, scale=scale, operands=operands)
    if uses_gpu(y):
        gpu_kernels().gated_delta(longest=longest, **arguments)
    else:
        launch(kernels.gated_delta, threads, **arguments)


@define_backward("q", "k", "v", "g", "beta", "initial_state")
def _gated_delta_backward(
    dy: Tensor,
    dfinal: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    normalises: bool,
    wanted: Wanted,
) -> Iterator[Gradients]:
    operands = DeltaOperands(q, k, v, g, beta, initial_state, cu_seqlens)
    states = _checked_state_shape(operands, "dy", dy)
    expect("dfinal", dfinal, states, dy)
    required("v", v, bool(wanted & _REPLAYED))
    d = {name: x.new_empty(x.shape) for name, x in dict(q=q, k=k, v=dy, g=g, beta=beta).items() if name in wanted}
    if "initial_state" in wanted:
        d["initial_state"] = dy.new_empty(states, dtype=torch.float32)
    yield d
    operands, longest = _prepared(operands)
    threads, shape, scale = _plan(q, dy, scale, normalises)
    grouped = wanted & {"q", "k"} if dy.shape[2] != q.shape[2] else set()
    by_value_head = {name: dy.new_empty(*dy.shape[:3], shape.key_size, dtype=torch.float32) for name in grouped}
    gradients = DeltaOperands(*map((d | by_value_head).get, DeltaOperands._fields))
    arguments = dict(shape=shape, dy=with_rows(dy), dfinal=with_rows(dfinal), scale=scale, operands=operands)
    if uses_gpu(dy):
        gpu_kernels().gated_delta_backward(longest=longest, gradients=gradients, **arguments)
    else:
        room = threads, ceil_div(longest, kernels.CHUNK), replay_floats(shape, target().lanes)
        prepare_memory(replays := dy.new_empty(room, dtype=torch.float32) if wanted & _REPLAYED else None)
        launch(gated_delta_backward, threads, replays=replays, gradients=gradients, **arguments)
    for name, parts in by_value_head.items():
        d[name].copy_(parts.unflatten(2, (q.shape[2], dy.shape[2] // q.shape[2])).sum(3))


@wraps(_gated_delta_backward)
def _gradients(dy: Tensor | None, dfinal: Tensor | None, q: Tensor, g: Tensor, **saved: object) -> Gradients:
    """Either result may be unused. A final state that was not asked for is an empty vector."""
    dfinal = None if dfinal is None or dfinal.dim() == 1 else dfinal
    if dy is None and dfinal is not None:
        dy = q.new_zeros(*g.shape, dfinal.shape[3])
    return {} if dy is None else _gated_delta_backward(dy=dy, dfinal=dfinal, q=q, g=g, **saved)


differentiate(
    _gated_delta, _gradients, ["y", "final"], only_for=dict(v=_REPLAYED, initial_state=_REPLAYED), makes_zeros=False
)
