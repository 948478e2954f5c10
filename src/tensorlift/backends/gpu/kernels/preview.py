"""A delta layer's preview: one softmax over the block's rows and a slot for the committed state."""

import triton
import triton.language as tl

from tensorlift.backends.gpu.chunks import CHUNK, SLAB, chunk_options, product
from tensorlift.backends.gpu.kernels.attention import queries_per_tile, reweighed
from tensorlift.backends.gpu.kernels.base import TILE_ROWS, Counts, Kernel, Runs, at, span_of_tile
from tensorlift.backends.gpu.maths import INF, Pointer, kernel, load, tile_for, tiles, typed
from tensorlift.specs.preview import HISTORY_ROWS

_HISTORY_ROWS = tl.constexpr(HISTORY_ROWS)


class PreviewKernel(Kernel, frozen=True):
    """y comes holding what the committed state recalls."""

    q: Runs
    k: Runs
    v: Runs
    g: Runs
    decay_history: bool
    exact: bool

    name = "gdn_preview"

    @property
    def function(self) -> triton.JITFunction:
        return _preview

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

    def grid(self, counts: Counts) -> tuple[int, ...]:
        return counts.tiles * self.parts, self.v.groups, tiles(self.v.size, SLAB.value)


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
        history = tl.load(typed(history_c, "float32") + head) * tl.log(span.rows.to(tl.float32) / _HISTORY_ROWS)
        history += tl.load(typed(history_bias, "float32") + head)
        total, mixed = tl.full(live.shape, 1, tl.float32), load(target, mask)
        peak = total * history
        if K.decay_history:
            mixed *= tl.exp(load(at(K.g, g, row, head), live))
        for left in range(0, span.rows, CHUNK):
            other = left + tl.arange(0, CHUNK)[:, None]
            keys = load(at(K.k, k, span.first_row + other, key_head) + key, (other < span.rows) & (key < K.k.size))
            values = load(at(K.v, v, span.first_row + other, head) + col, (other < span.rows) & (col < K.v.size))
            p, decay, peak = reweighed(
                tl.where(tl.trans(other) < span.rows, product(K.exact, queries, tl.trans(keys)), -INF), peak
            )
            total, mixed = total * decay + tl.sum(p, 1, keep_dims=True), product(K.exact, p, values, mixed * decay)
        tl.store(target, mixed / total, mask)
