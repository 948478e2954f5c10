"""The gated delta rule: the plain recurrence in a short pass, and chunks in a long one."""

import triton
import triton.language as tl

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.gpu.chunks import CHUNK, SLAB, advanced, chunk_options, corrections, decays, outputs, solved
from tensorlift.backends.gpu.kernels.base import Kernel, PassSizes, Runs, at, span_of
from tensorlift.backends.gpu.kernels.ring import Ring, number_of, recalled
from tensorlift.backends.gpu.maths import Block, Int, Many, Pointer, kernel, load, tile_for
from tensorlift.backends.segment import Segment


class DeltaKernel(Kernel, frozen=True):
    """The ring's parts are k, v, g and beta. The matrices [heads, Dk, Dv] follow the ring in memory.

    A preview's rows neither decay nor write, so their outputs are what the committed state recalls.
    """

    ring: Ring
    q: Runs
    heads: int
    value_size: int
    scale: float
    exact: bool

    name = "gated_delta"
    has_long_form = True

    @property
    def function(self) -> triton.JITFunction:
        return _chunked if self.is_long else _recurrent

    @property
    def tile(self) -> int:
        return tile_for(self.q.size)

    @property
    def chunk(self) -> int:
        """Its queries, keys and transposed keys are in shared memory together."""
        return CHUNK.value if self.tile <= 128 else CHUNK.value // 2

    @property
    def matrix_floats(self) -> int:
        return self.heads * self.q.size * self.value_size

    @property
    def options(self) -> dict[str, int]:
        return chunk_options(self.q.size)

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        return sizes.segments, self.heads, ceil_div(self.value_size, SLAB.value)


@triton.jit
def _slab(K: tl.constexpr, span: Segment, offset: Int) -> tuple[Pointer, Block, Block]:
    """This program's part of the matrices, which of its elements exist, and its columns."""
    key, col = tl.arange(0, K.tile)[:, None], tl.program_id(2) * SLAB + tl.arange(0, SLAB)[None, :]
    matrix = span.recurrent + offset + K.ring.floats + tl.program_id(1) * (K.q.size * K.value_size)
    return matrix + key * K.value_size + col, (key < K.q.size) & (col < K.value_size), col


@triton.jit
def _tokens(
    K: tl.constexpr, span: Segment, offset: Int, q: Pointer, sources: Many, position: Block, live: Block, key: Block,
    col: Block,
) -> tuple[Block, Block, Block, Block, Block]:  # fmt: skip
    """q, k, v, g and beta. A replayed token has no query any more."""
    head, first = tl.program_id(1), tl.zeros((1, 1), tl.int32)
    key_head, fresh = head // (K.heads // K.q.groups), position >= span.position
    writes = live & (position < span.position + tl.where(span.previews, 0, span.rows))
    return (
        load(at(K.q, q, span.first_row + position - span.position, key_head) + key, live & fresh & (key < K.q.size)),
        recalled(K.ring, "k", span, offset, sources[number_of(K.ring, "k")], position, key_head, key, writes),
        recalled(K.ring, "v", span, offset, sources[number_of(K.ring, "v")], position, head, col, writes),
        recalled(K.ring, "g", span, offset, sources[number_of(K.ring, "g")], position, head, first, writes),
        recalled(K.ring, "beta", span, offset, sources[number_of(K.ring, "beta")], position, head, first, writes),
    )


@triton.jit
def _emit(K: tl.constexpr, span: Segment, y: Pointer, position: Block, live: Block, col: Block, value: Block) -> None:
    run = (span.first_row + position - span.position) * K.heads + tl.program_id(1)
    tl.store(y + run * K.value_size + col, value * K.scale, live & (position >= span.position) & (col < K.value_size))


@kernel
def _recurrent(K: tl.constexpr, segments: Pointer, offset: Int, y: Pointer, q: Pointer, sources: Many) -> None:
    span = span_of(segments, tl.program_id(0))
    kept, exists, col = _slab(K, span, offset)
    state, end = load(kept, exists), span.position + span.rows
    for step in range(span.state_pos_in, end):
        position, key = step + tl.zeros((1, 1), tl.int32), tl.arange(0, K.tile)[:, None]
        query, k, v, g, beta = _tokens(K, span, offset, q, sources, position, position < end, key, col)
        state *= tl.exp(g)
        state += k * (beta * (v - tl.sum(k * state, 0, keep_dims=True)))
        _emit(K, span, y, position, position < end, col, tl.sum(query * state, 0, keep_dims=True))
        tl.store(kept, state, exists & (position + 1 == span.state_pos_out))


@kernel
def _chunked(K: tl.constexpr, segments: Pointer, offset: Int, y: Pointer, q: Pointer, sources: Many) -> None:
    span = span_of(segments, tl.program_id(0))
    kept, exists, col = _slab(K, span, offset)
    state, start, end = load(kept, exists), span.state_pos_in, span.position + span.rows
    while start < end:
        # A chunk ends where the state is to be kept.
        stop = tl.minimum(start + K.chunk, tl.where(start < span.state_pos_out, span.state_pos_out, end))
        position, key = start + tl.arange(0, K.chunk)[:, None], tl.arange(0, K.tile)[None, :]
        query, k, v, g, beta = _tokens(K, span, offset, q, sources, position, position < stop, key, col)
        decay = decays(g)
        u = corrections(K.exact, state, k, v, beta, decay, solved(K.exact, k, beta, decay.between))
        _emit(K, span, y, position, position < stop, col, outputs(K.exact, state, query, k, u, decay))
        state, start = advanced(K.exact, state, k, u, decay), stop
        if stop == span.state_pos_out:
            tl.store(kept, state, exists)
