"""The delta rule's gradients, in the letters of `chunks`, with W = (I + A)·U and S' the state after a chunk.

The state's gradient goes back through the chunks in turn, and gives dW and dv on its way:

    dW = (I + A)⁻ᵀ·((between·q·kᵀ)ᵀ·dy + until·k·dS')      dv = β·dW
    dS = whole·dS' + (since·q)ᵀ·dy − (since·k)ᵀ·dv

With the states replayed, the gradients of q, k, g and β then follow for all chunks at once.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tensorlift.backends.gpu.chunks import CHUNK, SLAB, below_diagonal, decays, product
from tensorlift.backends.gpu.maths import Block, Float, Many, kernel, load, store
from tensorlift.backends.gpu.ops.arrays import Array, at
from tensorlift.backends.gpu.ops.delta import Chunk, Job, by_head, chunk_count, own_slab, read_chunk, slab, square


def gated_delta_backward(shape: Any, longest: int, dy: Tensor, dfinal: Any, scale: float, *others: Any) -> None:
    """`others` are the six gradients, each None unless wanted and those of q and k by value head, then the operands."""
    (dq, dk, dv, dg, dbeta, dinitial), job = map(by_head, others[:6]), Job(shape, longest, *others[6:])
    dy, dstates, dw = dy.flatten(0, 1), None, None
    if replays := any(x is not None for x in (dq, dk, dg, dbeta)):
        states, dstates = (job.per_chunk(shape.key_size, shape.value_size) for _ in range(2))
        u, dw = (job.per_token(shape.value_size) for _ in range(2))
        job.advance(None, None, scale, states, u)
    job.launch(_retreat, job.by_slab, job.inverses, dy, by_head(dfinal), dv, dinitial, dstates, dw, scale)
    if replays:
        job.launch(_within_chunks, job.by_chunk, dy, job.values, states, dstates, u, dw, dq, dk, dg, dbeta, scale)


@kernel
def _retreat(
    inputs: Many, inverses: Array, dy: Array, dfinal: Array, dv: Array, dinitial: Array, dstates: Array, dws: Array,
    scale: Float, S: tl.constexpr,
) -> None:  # fmt: skip
    key, col, exists = slab(S, tl.program_id(1))
    dstate, count = own_slab(S, dfinal), chunk_count(S, inputs)
    for done in range(count):
        c = read_chunk(S, inputs, count - 1 - done)
        decay, mask = decays(c.g), c.live & (col < S.value_size)
        gradient = scale * load(at(dy, c.token, c.head, col), mask)
        du = product(
            S.exact,
            tl.trans(decay.between * product(S.exact, c.q, tl.trans(c.k))),
            gradient,
            decay.until * product(S.exact, c.k, dstate),
        )
        dw = product(S.exact, tl.trans(tl.load(square(inverses, c.slot))), du)
        if dv is not None:
            store(at(dv, c.token, c.head, col), c.beta * dw, mask)
        if dstates is not None:
            tl.store(at(dstates, c.slot, key, col), dstate, exists)
            tl.store(at(dws, c.token, c.head, col), dw, mask)
        dstate = product(S.exact, tl.trans(c.q), decay.since * gradient, decay.whole * dstate)
        dstate = product(S.exact, tl.trans(c.k), -decay.since * c.beta * dw, dstate)
    if dinitial is not None:
        tl.store(at(dinitial, tl.program_id(0), key, col), dstate, exists)


@triton.jit
def _across(x: Block) -> Block:
    return tl.sum(x, 1, keep_dims=True)


@triton.jit
def _store_before_norm(S: tl.constexpr, c: Chunk, dx: Array, gradient: Block, unit: Block, scale: Block) -> None:
    if S.normalises:
        gradient = scale * (gradient - unit * _across(unit * gradient))
    key = tl.arange(0, S.tile)[None, :]
    store(at(dx, c.token, c.head, key), gradient, c.live & (key < S.key_size))


@kernel
def _within_chunks(
    inputs: Many, dy: Array, v: Array, states: Array, dstates: Array, us: Array, dws: Array, dq: Array, dk: Array,
    dg: Array, dbeta: Array, scale: Float, S: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(1) >= chunk_count(S, inputs):
        return
    c = read_chunk(S, inputs, tl.program_id(1))
    # Sums over the value axis: dy·Sᵀ, dW·Sᵀ, U·dS'ᵀ, dy·Uᵀ, dW·Uᵀ, dW·v and S·dS'.
    read, erased, written = tl.zeros_like(c.k), tl.zeros_like(c.k), tl.zeros_like(c.k)
    mixing, solving = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
    given, carried = tl.zeros_like(c.g), 0.0
    for number in range(tl.cdiv(S.value_size, SLAB)):
        key, col, exists = slab(S, number)
        mask = c.live & (col < S.value_size)
        state, dstate = load(at(states, c.slot, key, col), exists), load(at(dstates, c.slot, key, col), exists)
        u, dw = load(at(us, c.token, c.head, col), mask), load(at(dws, c.token, c.head, col), mask)
        gradient = scale * load(at(dy, c.token, c.head, col), mask)
        read, erased = product(S.exact, gradient, tl.trans(state), read), product(S.exact, dw, tl.trans(state), erased)
        written = product(S.exact, u, tl.trans(dstate), written)
        mixing, solving = product(S.exact, gradient, tl.trans(u), mixing), product(S.exact, dw, tl.trans(u), solving)
        given += _across(dw * load(at(v, c.token, c.head, col), mask))
        carried += tl.sum(state * dstate)
    decay = decays(c.g)
    read, erased, written = decay.since * read, decay.since * erased, decay.until * written
    mixing, solving = decay.between * mixing, tl.where(below_diagonal(), -decay.between * solving, 0)
    if dq is not None:
        _store_before_norm(S, c, dq, product(S.exact, mixing, c.k, read), c.q, c.q_scale)
    if dk is not None:
        gradient = product(S.exact, c.beta * solving + tl.trans(c.beta * solving), c.k, written - c.beta * erased)
        _store_before_norm(S, c, dk, product(S.exact, tl.trans(mixing), c.q, gradient), c.k, c.k_scale)
    solving *= product(S.exact, c.k, tl.trans(c.k))
    if dbeta is not None:
        store(at(dbeta, c.token, c.head), given - _across(erased * c.k) + _across(solving), c.live)
    if dg is not None:
        # A token's gate is in the decay of every pair that it lies between, and of the state on either side.
        pairs = tl.cumsum(mixing * product(S.exact, c.q, tl.trans(c.k)) + c.beta * solving, 0, reverse=True)
        earlier = _across(tl.where(below_diagonal(), pairs + tl.trans(_across(written * c.k)), 0))
        later = tl.cumsum(_across(read * c.q - c.beta * erased * c.k), 0, reverse=True)
        store(at(dg, c.token, c.head), earlier + later + decay.whole * carried, c.live)
