"""What only a previewed block needs: a mixer in place of the delta rule's recurrence, and its coreset of experts."""

import triton
import triton.language as tl

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.gpu.chunks import CHUNK, SLAB, chunk_options, product
from tensorlift.backends.gpu.kernels.attention import queries_per_tile, reweighed
from tensorlift.backends.gpu.kernels.base import TILE_ROWS, Kernel, PassSizes, Runs, at, span_of, span_of_tile
from tensorlift.backends.gpu.kernels.routing import Choosing, first_best
from tensorlift.backends.gpu.maths import INF, Block, Pointer, kernel, load, tile_for, typed
from tensorlift.backends.segment import Segment
from tensorlift.specs.preview import HISTORY_ROWS

_HISTORY_ROWS = tl.constexpr(HISTORY_ROWS)


class PreviewKernel(Kernel, frozen=True):
    """One softmax over the block's rows and a slot for the committed state. y comes holding what that state recalls."""

    q: Runs
    k: Runs
    v: Runs
    g: Runs
    decay_history: bool
    exact: bool

    name = "gdn_preview"

    @property
    def tile(self) -> int:
        return tile_for(self.q.size)

    @property
    def tile_queries(self) -> int:
        return queries_per_tile(self.tile, self.exact)

    @property
    def parts(self) -> int:
        """The programs that share a tile of rows."""
        return TILE_ROWS // self.tile_queries

    @property
    def options(self) -> dict[str, int]:
        return chunk_options(self.q.size)

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        return sizes.tiles * self.parts, self.v.groups, ceil_div(self.v.size, SLAB.value)


@PreviewKernel.runs
@kernel
def _preview(
    K: tl.constexpr, segments: Pointer, tiles: Pointer, y: Pointer, q: Pointer, k: Pointer, v: Pointer, g: Pointer,
    logit_scale: Pointer, history_bias: Pointer, history_c: Pointer,
) -> None:  # fmt: skip
    span, top = span_of_tile(segments, tiles, tl.program_id(0) // K.parts)
    top += tl.program_id(0) % K.parts * K.tile_queries
    if span.previews & (top < span.rows):
        head, token = tl.program_id(1), top + tl.arange(0, K.tile_queries)[:, None]
        key, col = tl.arange(0, K.tile)[None, :], tl.program_id(2) * SLAB + tl.arange(0, SLAB)[None, :]
        key_head, row, live = head // (K.v.groups // K.q.groups), span.first_row + token, token < span.rows
        mask = live & (col < K.v.size)
        target = y + (row * K.v.groups + head) * K.v.size + col
        queries = load(at(K.q, q, row, key_head) + key, live & (key < K.q.size))
        queries *= tl.load(typed(logit_scale, "float32") + head)
        history = tl.load(typed(history_c, "float32") + head) * tl.log(tl.cast(span.rows, tl.float32) / _HISTORY_ROWS)
        history += tl.load(typed(history_bias, "float32") + head)
        total, mixed = tl.full(live.shape, 1, tl.float32), load(target, mask)
        row_max = total * history
        if K.decay_history:
            mixed *= tl.exp(load(at(K.g, g, row, head), live))
        for left in range(0, span.rows, CHUNK):
            other = left + tl.arange(0, CHUNK)[:, None]
            keys = load(at(K.k, k, span.first_row + other, key_head) + key, (other < span.rows) & (key < K.k.size))
            values = load(at(K.v, v, span.first_row + other, head) + col, (other < span.rows) & (col < K.v.size))
            p, decay, row_max = reweighed(
                tl.where(tl.trans(other) < span.rows, product(K.exact, queries, tl.trans(keys)), -INF), row_max
            )
            total, mixed = total * decay + tl.sum(p, 1, keep_dims=True), product(K.exact, p, values, mixed * decay)
        tl.store(target, mixed / total, mask)


class CoresetKernel(Choosing, frozen=True):
    top_p: float

    name = "coreset"

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        return (sizes.segments,)


@triton.jit
def _kept_experts(K: tl.constexpr, x: Pointer, span: Segment) -> Block:
    col, mass = tl.arange(0, K.tile_cols)[None, :], tl.full((1, K.tile_cols), 0, tl.float32)
    for top in range(0, span.rows * K.x.groups, K.tile_rows):
        run = top + tl.arange(0, K.tile_rows)[:, None]
        exists = (run < span.rows * K.x.groups) & (col < K.x.size)
        logits = tl.load(at(K.x, x, span.first_row + run // K.x.groups, run % K.x.groups) + col, exists, -INF)
        p, free = tl.exp(logits - tl.max(logits, 1, keep_dims=True)), exists
        for _ in range(K.count):
            free &= col != first_best(p, free)
        mass += tl.sum(tl.where(exists & ~free, p / tl.sum(p, 1, keep_dims=True), 0), 0, keep_dims=True)
    kept = col == first_best(mass, col < K.x.size)
    enough, count = K.top_p * tl.sum(mass), 1
    while (tl.sum(tl.where(kept, mass, 0)) < enough) & (count < K.x.size):
        kept |= col == first_best(mass, (col < K.x.size) & ~kept)
        count += 1
    return kept


@CoresetKernel.runs
@kernel
def _coreset(K: tl.constexpr, segments: Pointer, y: Pointer, x: Pointer) -> None:
    span, col = span_of(segments, tl.program_id(0)), tl.arange(0, K.tile_cols)[None, :]
    kept = col < K.x.size
    if span.previews:
        kept = _kept_experts(K, x, span)
    for top in range(0, span.rows * K.x.groups, K.tile_rows):
        run = span.first_row * K.x.groups + top + tl.arange(0, K.tile_rows)[:, None]
        mask = (run < (span.first_row + span.rows) * K.x.groups) & (col < K.x.size)
        logits = load(at(K.x, x, run // K.x.groups, run % K.x.groups) + col, mask)
        tl.store(y + run * K.x.size + col, tl.where(kept, logits, -INF), mask)
