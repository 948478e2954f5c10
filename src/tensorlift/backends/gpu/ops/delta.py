"""The gated delta rule in chunks. All chunks are solved at once, and only the state goes through them in turn."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.gpu import chunks
from tensorlift.backends.gpu.chunks import CHUNK, SLAB, advanced, corrections, decays, outputs, solved
from tensorlift.backends.gpu.maths import Block, Float, Int, Pointer, kernel, load, store, tile_for
from tensorlift.backends.gpu.ops.arrays import Array, array, at, launch
from tensorlift.backends.gpu.ops.rows import row_op
from tensorlift.backends.op_records import L2_EPS, DeltaOperands, DeltaShape
from tensorlift.errors import BadValueError
from tensorlift.plan.rows import L2_NORM_FORWARD


class Sizes(NamedTuple):
    heads: int
    group: int  # value heads for each key head
    key_size: int
    value_size: int
    tile: int
    exact: bool


class Inputs(NamedTuple):
    """With the batch's rows end to end: q and k [N, Hk, Dk], normalised if that is asked, and g and beta [N, Hv]."""

    q: Array
    k: Array
    g: Array
    beta: Array
    bounds: Array


class SolvedChunks:
    """What both passes start from."""

    def __init__(self, shape: DeltaShape, longest: int, x: DeltaOperands[Tensor]) -> None:
        if shape.key_size > chunks.MOST_KEY_SIZE:
            raise BadValueError(f"on a GPU, `q` must have heads of at most {chunks.MOST_KEY_SIZE} elements")
        batch, tokens, heads = x.g.shape
        bounds = torch.arange(batch + 1, device=x.q.device) * tokens if x.cu_seqlens is None else x.cu_seqlens
        self.values, self._initial = merged(x.v), merged(x.initial_state)
        q, k = (_unit(y) if shape.normalises else y.flatten(0, 1) for y in (x.q, x.k))
        self._inputs = Inputs(array(q), array(k), array(merged(x.g)), array(merged(x.beta)), array(bounds))
        sizes = shape.key_size, shape.value_size, tile_for(shape.key_size)
        self.sizes = Sizes(heads, heads // max(x.q.shape[2], 1), *sizes, x.q.dtype == torch.float32)
        self._tokens, self._device, self._sequences = batch * tokens, q.device, len(bounds) - 1
        self.by_chunk = self._sequences * heads, ceil_div(longest, CHUNK.value)
        self.by_slab = self._sequences * heads, ceil_div(shape.value_size, SLAB.value)
        self.inverses = self.per_chunk(CHUNK.value, CHUNK.value)
        self.launch(_solve, self.by_chunk, inverses=self.inverses)

    def per_chunk(self, *shape: int) -> Tensor:
        slots = self._tokens // CHUNK.value + self._sequences
        return torch.empty(slots * self.sizes.heads, *shape, dtype=torch.float32, device=self._device)

    def per_token(self, size: int) -> Tensor:
        return torch.empty(self._tokens, self.sizes.heads, size, dtype=torch.float32, device=self._device)

    def launch(self, function: triton.JITFunction, grid: tuple[int, int], /, **named: object) -> None:
        options = chunks.chunk_options(self.sizes.key_size)
        launch(function, self._device, grid, inputs=self._inputs, S=self.sizes, **named, **options)

    def advance(self, scale: float, **results: Tensor | None) -> None:
        operands = dict(inverses=self.inverses, v=self.values, initial=self._initial, scale=scale)
        self.launch(_advance, self.by_slab, **operands, **results)


def _unit(x: Tensor) -> Tensor:
    y = x.new_empty(x.shape, dtype=torch.float32)
    row_op(L2_NORM_FORWARD, y=y.flatten(0, 2), x=x.flatten(0, 2), eps=L2_EPS)
    return y.flatten(0, 1)


def merged(x: Tensor | None) -> Tensor | None:
    """With its first two axes as one."""
    return None if x is None else x.flatten(0, 1)


def gated_delta(
    shape: DeltaShape, longest: int, y: Tensor, final: Tensor | None, scale: float, operands: DeltaOperands[Tensor]
) -> None:
    SolvedChunks(shape, longest, operands).advance(scale, y=merged(y), final=merged(final), states=None, corrected=None)


class Chunk(NamedTuple):
    head: Int
    slot: Int  # in what is kept for each chunk and head
    token: Block
    live: Block
    g: Block
    beta: Block


@triton.jit
def chunk_count(S: tl.constexpr, inputs: Inputs) -> Int:
    """Of this program's sequence."""
    sequence = tl.program_id(0) // S.heads
    return tl.cdiv(tl.load(at(inputs.bounds, sequence + 1)) - tl.load(at(inputs.bounds, sequence)), CHUNK).to(tl.int32)


@triton.jit
def queries_and_keys(S: tl.constexpr, inputs: Inputs, c: Chunk, key: Block) -> tuple[Block, Block]:
    head, mask = c.head // S.group, c.live & (key < S.key_size)
    return load(at(inputs.q, c.token, head, key), mask), load(at(inputs.k, c.token, head, key), mask)


@triton.jit
def read_chunk(S: tl.constexpr, inputs: Inputs, number: Int) -> Chunk:
    sequence, head = tl.program_id(0) // S.heads, tl.program_id(0) % S.heads
    start = tl.load(at(inputs.bounds, sequence))
    token = start + number * CHUNK + tl.arange(0, CHUNK)[:, None]
    live = token < tl.load(at(inputs.bounds, sequence + 1))
    g, beta = load(at(inputs.g, token, head), live), load(at(inputs.beta, token, head), live)
    slot = (start // CHUNK + sequence + number) * S.heads + head
    return Chunk(head, slot, token, live, g, beta)


@triton.jit
def square(x: Array, slot: Int) -> Pointer:
    return at(x, slot, tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :])


@triton.jit
def slab(S: tl.constexpr, number: Int) -> tuple[Block, Block, Block]:
    """The rows and columns of a part of the state, and which of its elements exist."""
    key, col = tl.arange(0, S.tile)[:, None], tl.arange(0, SLAB)[None, :] + number * SLAB
    return key, col, (key < S.key_size) & (col < S.value_size)


@triton.jit
def own_slab(S: tl.constexpr, states: Array) -> Block:
    key, col, exists = slab(S, tl.program_id(1))
    return (
        tl.zeros(exists.shape, tl.float32) if states is None else load(at(states, tl.program_id(0), key, col), exists)
    )


@kernel
def _solve(inputs: Inputs, inverses: Array, S: tl.constexpr) -> None:
    if tl.program_id(1) < chunk_count(S, inputs):
        c = read_chunk(S, inputs, tl.program_id(1))
        _q, k = queries_and_keys(S, inputs, c, tl.arange(0, S.tile)[None, :])
        tl.store(square(inverses, c.slot), solved(S.exact, k, c.beta, decays(c.g).between))


@kernel
def _advance(
    inputs: Inputs, inverses: Array, v: Array, initial: Array, y: Array, final: Array, states: Array, corrected: Array,
    scale: Float, S: tl.constexpr,
) -> None:  # fmt: skip
    """Writes whichever are given. `states` are those before each chunk, and `corrected` is U."""
    key, col, exists = slab(S, tl.program_id(1))
    state = own_slab(S, initial)
    for number in range(chunk_count(S, inputs)):
        c = read_chunk(S, inputs, number)
        q, k = queries_and_keys(S, inputs, c, tl.arange(0, S.tile)[None, :])
        decay, mask = decays(c.g), c.live & (col < S.value_size)
        values = load(at(v, c.token, c.head, col), mask)
        u = corrections(S.exact, state, k, values, c.beta, decay, tl.load(square(inverses, c.slot)))
        if y is not None:
            store(at(y, c.token, c.head, col), scale * outputs(S.exact, state, q, k, u, decay), mask)
        if states is not None:
            tl.store(at(states, c.slot, key, col), state, exists)
            tl.store(at(corrected, c.token, c.head, col), u, mask)
        state = advanced(S.exact, state, k, u, decay)
    if final is not None:
        tl.store(at(final, tl.program_id(0), key, col), state, exists)
