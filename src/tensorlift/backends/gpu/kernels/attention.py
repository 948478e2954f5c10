"""Flash attention over pages. A short pass splits each token's keys over programs, and then merges their results."""

import triton
import triton.language as tl

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.gpu.kernels.base import TILE_ROWS, Kernel, PassSizes, Runs, at, span_of_row, span_of_tile
from tensorlift.backends.gpu.kernels.pages import Pages, entries, key_biases
from tensorlift.backends.gpu.maths import INF, Block, Int, Pointer, dot, kernel, load, tanh, tile_for, typed
from tensorlift.backends.segment import Segment
from tensorlift.specs import Mask

# Eight key heads then fill an H100.
MOST_SPLITS = 16
# A tile of queries and two of keys must fit in shared memory.
MOST_HEAD_SIZE = 256


def queries_per_tile(width: int, exact: bool) -> int:
    """An exact product of float32 holds each factor twice in shared memory."""
    return max(16, min(TILE_ROWS, 4096 // width)) if exact else TILE_ROWS


class AttentionKernel(Kernel, frozen=True):
    """`partials` is [rows, heads, splits, value size + 4]: values, a maximum and a sum."""

    pages: Pages
    q: Runs
    scale: float
    mask: Mask
    softcap: float | None
    splits: int
    sink_stride: int = 0
    distance_stride: int = 0
    distances: int = 0

    has_long_form = True

    @property
    def name(self) -> str:
        return f"attention_{self.pages.dtype}"

    @property
    def function(self) -> triton.JITFunction:
        return _attend_tiles if self.is_long else _attend_splits

    @property
    def group(self) -> int:
        return self.q.groups // self.pages.heads

    @property
    def tile_group(self) -> int:
        return tile_for(self.group, self.tile_queries)

    @property
    def group_tiles(self) -> int:
        return ceil_div(self.group, self.tile_group)

    @property
    def tile_queries(self) -> int:
        return queries_per_tile(self.pages.tile, self.pages.dtype == "float32")

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": 8 if self.is_long and self.pages.value_tile > 128 else 4, "num_stages": 2}

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        if self.is_long:
            return sizes.tiles, self.q.groups, TILE_ROWS // self.tile_queries
        return sizes.rows, self.pages.heads * self.group_tiles, self.splits


@triton.jit
def _seen(K: tl.constexpr, span: Segment, position: Int) -> tuple[Int, Int]:
    """The first position that a query sees, and the one after its last."""
    first = position * 0
    if K.mask.window is not None:
        first = tl.maximum(position - K.mask.window + 1, 0)
    if K.mask.chunk is not None:
        first = tl.maximum(first, position - position % K.mask.chunk)
    return first, tl.where(span.previews, span.position + span.rows, position + 1)


@triton.jit
def _biased(
    K: tl.constexpr,
    scores: Block,
    slopes: Pointer,
    distance_bias: Pointer,
    row: Int,
    head: Int,
    live: Block,
    ago: Block,
) -> Block:
    """With the biases that go by how long `ago` each key was."""
    if slopes is not None:
        scores -= load(typed(slopes, "float32") + head + tl.zeros(live.shape, tl.int32), live) * ago.to(tl.float32)
    if distance_bias is not None:
        table = typed(distance_bias, "float32") + row * K.distance_stride + head * K.distances
        scores += load(table + tl.zeros(scores.shape, tl.int32) + tl.minimum(tl.maximum(ago, 0), K.distances - 1), live)
    return scores


@triton.jit
def _attend(
    K: tl.constexpr,
    span: Segment,
    offset: Int,
    q: Pointer,
    slopes: Pointer,
    distance_bias: Pointer,
    row: Int,
    head: Int,
    key_head: Int,
    live: Block,
    position: Block,
    start: Int,
    end: Int,
) -> tuple[Block, Block, Block]:
    """Each query's maximum, its Σexp(score − maximum) and its values so weighted, over keys from `start` to `end`."""
    P: tl.constexpr = K.pages
    col, value_col, key = tl.arange(0, P.tile)[None, :], tl.arange(0, P.value_tile)[None, :], tl.arange(0, P.tile_keys)
    queries = load(at(K.q, q, row, head) + col, live & (col < P.size))
    first, last = _seen(K, span, position)
    row_max, total = tl.full(live.shape, -INF, tl.float32), tl.zeros(live.shape, tl.float32)
    mixed = tl.full((live.shape[0], P.value_tile), 0, tl.float32)
    for left in range(start - start % P.tile_keys, end, P.tile_keys):
        keys, values = entries(P, span, offset, key_head, left)
        stored = left + key[:, None] < end
        scores = dot(queries, tl.trans(tl.load(keys + key[:, None] * P.size + col, stored & (col < P.size), 0.0)))
        scores *= K.scale
        if K.softcap is not None:
            scores = K.softcap * tanh(scores / K.softcap)
        scores = _biased(K, scores, slopes, distance_bias, row, head, live, position - left - key[None, :])
        if P.bias_rows > 0:
            by_key = key_biases(P, span, offset, head + tl.zeros(live.shape, tl.int32), left) + key[None, :]
            scores += load(by_key, live & (left + key[None, :] < end))
        scores = tl.where((left + key[None, :] >= first) & (left + key[None, :] < last), scores, -INF)
        weights, decay, row_max = reweighed(scores, row_max)
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        block = tl.load(values + key[:, None] * P.value_size + value_col, stored & (value_col < P.value_size), 0.0)
        mixed = dot(weights, block, mixed * decay)
    return row_max, total, mixed


@triton.jit
def reweighed(scores: Block, row_max: Block) -> tuple[Block, Block, Block]:
    """A step of the running softmax: the weights of these scores, the factor for earlier ones, and the new maximum."""
    higher = tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
    base = tl.where(higher == -INF, 0, higher)
    return tl.exp(scores - base), tl.exp(row_max - base), higher


@triton.jit
def _denominator(sinks: Pointer, sink: Int, row_max: Block, total: Block, may_be_empty: tl.constexpr) -> Block:
    if sinks is not None:
        total += tl.exp(tl.load(typed(sinks, "float32") + sink) - row_max)
    if may_be_empty:
        total = tl.where(row_max == -INF, 1, total)
    return total


@kernel
def _attend_tiles(
    K: tl.constexpr, rows: Int, segments: Pointer, owners: Pointer, tiles: Pointer, offset: Int, y: Pointer,
    partials: Pointer, q: Pointer, sinks: Pointer, slopes: Pointer, distance_bias: Pointer,
) -> None:  # fmt: skip
    span, top = span_of_tile(segments, tiles, tl.program_id(0))
    top += tl.program_id(2) * K.tile_queries
    if top >= span.rows:
        return
    head, token = tl.program_id(1), top + tl.arange(0, K.tile_queries)[:, None]
    row, live = span.first_row + token, token < span.rows
    start = _seen(K, span, span.position + top)[0]
    end = _seen(K, span, span.position + tl.minimum(top + K.tile_queries, span.rows) - 1)[1]
    row_max, total, mixed = _attend(
        K, span, offset, q, slopes, distance_bias, row, head, head // K.group, live, span.position + token, start, end
    )
    total = _denominator(sinks, tl.where(live, row, 0) * K.sink_stride + head, row_max, total, K.pages.bias_rows > 0)
    col = tl.arange(0, K.pages.value_tile)[None, :]
    target = y + (row * K.q.groups + head) * K.pages.value_size + col
    tl.store(target, mixed / total, live & (col < K.pages.value_size))


@kernel
def _attend_splits(
    K: tl.constexpr, rows: Int, segments: Pointer, owners: Pointer, tiles: Pointer, offset: Int, y: Pointer,
    partials: Pointer, q: Pointer, sinks: Pointer, slopes: Pointer, distance_bias: Pointer,
) -> None:  # fmt: skip
    """The splits follow from the token's own position, so one graph serves every depth."""
    P: tl.constexpr = K.pages
    row, key_head, split = tl.program_id(0), tl.program_id(1) // K.group_tiles, tl.program_id(2)
    member = tl.program_id(1) % K.group_tiles * K.tile_group + tl.arange(0, K.tile_group)[:, None]
    span, position = span_of_row(segments, owners, row, rows)
    first, last = _seen(K, span, position)
    first -= first % P.tile_keys
    share = tl.cdiv(last - first, K.splits * P.tile_keys) * P.tile_keys
    start, head, live = first + split * share, key_head * K.group + member, member < K.group
    end = tl.minimum(start + share, last)
    row_max, total, mixed = _attend(
        K, span, offset, q, slopes, distance_bias, row, head, key_head, live, position, start, end
    )
    partial = partials + ((row * K.q.groups + head) * K.splits + split) * (P.value_size + 4)
    col = tl.arange(0, P.value_tile)[None, :]
    tl.store(partial + col, mixed, live & (col < P.value_size))
    tl.store(partial + P.value_size, row_max, live)
    tl.store(partial + P.value_size + 1, total, live)


class MergeKernel(Kernel, frozen=True):
    heads: int
    size: int
    splits: int
    sink_stride: int = 0
    may_be_empty: bool = False  # biases may hide every key from a query
    tile_heads: int = 4

    name = "merge_attention"

    @property
    def tile(self) -> int:
        return tile_for(self.size)

    @property
    def tile_splits(self) -> int:
        return triton.next_power_of_2(self.splits)

    def for_long_pass(self) -> None:
        return None

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        return sizes.rows, ceil_div(self.heads, self.tile_heads)


@MergeKernel.runs
@kernel
def _merge(K: tl.constexpr, y: Pointer, partials: Pointer, sinks: Pointer) -> None:
    head = tl.program_id(1) * K.tile_heads + tl.arange(0, K.tile_heads)[:, None]
    run, split, col = tl.program_id(0) * K.heads + head, tl.arange(0, K.tile_splits)[None, :], tl.arange(0, K.tile)
    partial, exists = partials + (run * K.splits + split) * (K.size + 4), (head < K.heads) & (split < K.splits)
    maxima = tl.load(partial + K.size, exists, -INF)
    row_max = tl.max(maxima, 1, keep_dims=True)
    weights = tl.exp(maxima - row_max)
    if K.may_be_empty:
        weights = tl.where(row_max == -INF, 0, weights)
    total = tl.sum(weights * load(partial + K.size + 1, exists), 1, keep_dims=True)
    sink = tl.program_id(0) * K.sink_stride + tl.minimum(head, K.heads - 1)
    total = _denominator(sinks, sink, row_max, total, K.may_be_empty)
    parts = load(partial[:, :, None] + col[None, None, :], exists[:, :, None] & (col[None, None, :] < K.size))
    mixed = tl.sum(parts * weights[:, :, None], 1)
    tl.store(y + run * K.size + col[None, :], mixed / total, (head < K.heads) & (col[None, :] < K.size))
