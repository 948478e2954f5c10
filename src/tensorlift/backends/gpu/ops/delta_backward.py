"""The delta rule's gradients, in the letters of `chunks`, with W = (I + A)·U and S' the state after a chunk.

The state's gradient goes back through the chunks in turn, and gives dW and dv on its way:

    dW = (I + A)⁻ᵀ·((between·q·kᵀ)ᵀ·dy + until·k·dS')      dv = β·dW
    dS = whole·dS' + (since·q)ᵀ·dy − (since·k)ᵀ·dv

With the states replayed, the gradients of q, k, g and β then follow for all chunks at once.
"""

import triton
import triton.language as tl
from torch import Tensor

from tensorlift.backends.gpu.chunks import CHUNK, SLAB, below_diagonal, decays, product
from tensorlift.backends.gpu.maths import Block, Float, Int, kernel, load, store
from tensorlift.backends.gpu.ops.arrays import Array, at
from tensorlift.backends.gpu.ops.delta import (
    Chunk,
    Inputs,
    SolvedChunks,
    chunk_count,
    merged,
    own_slab,
    queries_and_keys,
    read_chunk,
    slab,
    square,
)
from tensorlift.backends.gpu.ops.rows import row_op
from tensorlift.backends.op_records import L2_EPS, DeltaGradients, DeltaOperands, DeltaShape
from tensorlift.plan.rows import L2_NORM_BACKWARD


def gated_delta_backward(
    shape: DeltaShape, longest: int, dy: Tensor, dfinal: Tensor | None, scale: float,
    gradients: DeltaGradients[Tensor], operands: DeltaOperands[Tensor],
) -> None:  # fmt: skip
    solved, d = SolvedChunks(shape, longest, operands), DeltaOperands(*map(merged, gradients))
    dstates = dws = None
    if replays := any(x is not None for x in (d.q, d.k, d.g, d.beta)):
        states, dstates = (solved.per_chunk(shape.key_size, shape.value_size) for _ in range(2))
        us, dws = (solved.per_token(shape.value_size) for _ in range(2))
        solved.advance(scale, y=None, final=None, states=states, corrected=us)
    shared = dict(dy=merged(dy), dstates=dstates, dws=dws, scale=scale)
    ends = dict(dfinal=merged(dfinal), dinitial=d.initial_state)
    solved.launch(_retreat, solved.by_slab, inverses=solved.inverses, dv=d.v, **ends, **shared)
    if not replays:
        return
    dq, dk = (solved.per_token(shape.key_size) if shape.normalises and x is not None else x for x in (d.q, d.k))
    replayed = dict(v=solved.values, states=states, us=us)
    solved.launch(_within_chunks, solved.by_chunk, dq=dq, dk=dk, dg=d.g, dbeta=d.beta, **replayed, **shared)
    for dx, dunit, x in (d.q, dq, operands.q), (d.k, dk, operands.k):
        if dunit is not dx:
            by_value_head = x.repeat_interleave(solved.sizes.group, 2).flatten(0, 2)
            row_op(L2_NORM_BACKWARD, dx=merged(dx), dy=merged(dunit), x=by_value_head, eps=L2_EPS)


@kernel
def _retreat(
    inputs: Inputs, inverses: Array, dy: Array, dfinal: Array, dv: Array, dinitial: Array, dstates: Array, dws: Array,
    scale: Float, S: tl.constexpr,
) -> None:  # fmt: skip
    key, col, exists = slab(S, tl.program_id(1))
    dstate, count = own_slab(S, dfinal), chunk_count(S, inputs)
    for done in range(count):
        c = read_chunk(S, inputs, count - 1 - done)
        q, k = queries_and_keys(S, inputs, c, tl.arange(0, S.tile)[None, :])
        decay, mask = decays(c.g), c.live & (col < S.value_size)
        gradient = scale * load(at(dy, c.token, c.head, col), mask)
        du = product(
            S.exact,
            tl.trans(decay.between * product(S.exact, q, tl.trans(k))),
            gradient,
            decay.until * product(S.exact, k, dstate),
        )
        dw = product(S.exact, tl.trans(tl.load(square(inverses, c.slot))), du)
        if dv is not None:
            store(at(dv, c.token, c.head, col), c.beta * dw, mask)
        if dstates is not None:
            tl.store(at(dstates, c.slot, key, col), dstate, exists)
            tl.store(at(dws, c.token, c.head, col), dw, mask)
        dstate = product(S.exact, tl.trans(q), decay.since * gradient, decay.whole * dstate)
        dstate = product(S.exact, tl.trans(k), -decay.since * c.beta * dw, dstate)
    if dinitial is not None:
        tl.store(at(dinitial, tl.program_id(0), key, col), dstate, exists)


@triton.jit
def _across(x: Block) -> Block:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _values(S: tl.constexpr, x: Array, c: Chunk, left: Int) -> Block:
    col = tl.arange(0, SLAB)[None, :] + left
    return load(at(x, c.token, c.head, col), c.live & (col < S.value_size))


@triton.jit
def _transposed_state(S: tl.constexpr, states: Array, c: Chunk, key: Block, left: Int) -> Block:
    col = tl.arange(0, SLAB)[:, None] + left
    return load(at(states, c.slot, key, col), (key < S.key_size) & (col < S.value_size))


@kernel
def _within_chunks(
    inputs: Inputs, dy: Array, v: Array, states: Array, dstates: Array, us: Array, dws: Array, dq: Array, dk: Array,
    dg: Array, dbeta: Array, scale: Float, S: tl.constexpr,
) -> None:  # fmt: skip
    """Both axes of the state go in slabs, since whole ones would not fit in the registers."""
    if tl.program_id(1) >= chunk_count(S, inputs):
        return
    c = read_chunk(S, inputs, tl.program_id(1))
    decay, square_zeros = decays(c.g), tl.zeros((CHUNK, CHUNK), tl.float32)
    # The gradients of q·kᵀ, and of β·k·kᵀ.
    mixing, solving, dbetas = square_zeros, square_zeros, tl.zeros_like(c.g)
    for left in range(0, S.value_size, SLAB):
        u, dw = tl.trans(_values(S, us, c, left)), _values(S, dws, c, left)
        mixing = product(S.exact, _values(S, dy, c, left), u, mixing)
        solving = product(S.exact, dw, u, solving)
        dbetas += _across(dw * _values(S, v, c, left))
    mixing, solving = scale * decay.between * mixing, tl.where(below_diagonal(CHUNK), -decay.between * solving, 0)
    # The gradients of the decays' logarithms.
    between, since, until, whole = square_zeros, tl.zeros_like(c.g), tl.zeros_like(c.g), 0.0
    for top in range(0, S.key_size, SLAB):
        key, zeros = tl.arange(0, SLAB)[None, :] + top, tl.zeros((CHUNK, SLAB), tl.float32)
        read, erased, written = zeros, zeros, zeros
        for left in range(0, S.value_size, SLAB):
            state, dstate = _transposed_state(S, states, c, key, left), _transposed_state(S, dstates, c, key, left)
            read = product(S.exact, _values(S, dy, c, left), state, read)
            erased = product(S.exact, _values(S, dws, c, left), state, erased)
            written = product(S.exact, _values(S, us, c, left), dstate, written)
            whole += tl.sum(state * dstate)
        read, erased, written = scale * decay.since * read, decay.since * erased, decay.until * written
        q, k = queries_and_keys(S, inputs, c, key)
        if dq is not None:
            store(at(dq, c.token, c.head, key), product(S.exact, mixing, k, read), c.live & (key < S.key_size))
        if dk is not None:
            gradient = product(S.exact, c.beta * solving + tl.trans(c.beta * solving), k, written - c.beta * erased)
            gradient = product(S.exact, tl.trans(mixing), q, gradient)
            store(at(dk, c.token, c.head, key), gradient, c.live & (key < S.key_size))
        solved = solving * product(S.exact, k, tl.trans(k))
        dbetas += _across(solved) - _across(erased * k)
        between += mixing * product(S.exact, q, tl.trans(k)) + c.beta * solved
        since += _across(read * q - c.beta * erased * k)
        until += _across(written * k)
    if dbeta is not None:
        store(at(dbeta, c.token, c.head), dbetas, c.live)
    if dg is not None:
        # A token's gate is in the decay of every pair that it lies between, and of the state on either side.
        earlier = _across(tl.where(below_diagonal(CHUNK), tl.cumsum(between, 0, reverse=True) + tl.trans(until), 0))
        store(at(dg, c.token, c.head), earlier + tl.cumsum(since, 0, reverse=True) + decay.whole * whole, c.live)
