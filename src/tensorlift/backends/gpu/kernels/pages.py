"""The cache of keys and values."""

import msgspec
import triton
import triton.language as tl

from tensorlift.backends.gpu.kernels.base import Kernel, PassSizes, Runs, at, span_of_row
from tensorlift.backends.gpu.maths import Block, Int, Pointer, kernel, load, store, tile_for, typed
from tensorlift.backends.image import PAGE_TOKENS
from tensorlift.backends.segment import Segment


class Pages(msgspec.Struct, frozen=True):
    """A layer's part of a page: keys [heads, tokens, size], values likewise, and key biases [bias_rows, tokens]."""

    dtype: str
    pool: int
    heads: int
    size: int
    value_size: int
    bias_rows: int = 0  # one for each query head, in float32
    tokens: int = PAGE_TOKENS

    @property
    def bias_start(self) -> int:
        return self.tokens * self.heads * (self.size + self.value_size) * (4 if self.dtype == "float32" else 2)

    @property
    def bytes(self) -> int:
        return self.bias_start + 4 * self.bias_rows * self.tokens

    @property
    def tile(self) -> int:
        return tile_for(self.size)

    @property
    def value_tile(self) -> int:
        return tile_for(self.value_size)

    @property
    def tile_keys(self) -> int:
        """As many as shared memory holds."""
        return max(16, min(64, 64 * 128 // max(self.tile, self.value_tile)) // (2 if self.dtype == "float32" else 1))


@triton.jit
def _page(P: tl.constexpr, span: Segment, offset: Int, position: Int) -> Int:
    return tl.load(typed(tl.load(span.pools + P.pool), "int64") + position // P.tokens) + offset


@triton.jit
def key_biases(P: tl.constexpr, span: Segment, offset: Int, query_head: Int, position: Int) -> Pointer:
    start = typed(_page(P, span, offset, position) + P.bias_start, "float32")
    return start + query_head * P.tokens + position % P.tokens


@triton.jit
def entries(P: tl.constexpr, span: Segment, offset: Int, head: Int, position: Int) -> tuple[Pointer, Pointer]:
    """Where a position's key and value start."""
    page = tl.multiple_of(typed(_page(P, span, offset, position), P.dtype), 16)
    slot = head * P.tokens + position % P.tokens
    return page + slot * P.size, page + P.heads * P.tokens * P.size + slot * P.value_size


class StoreKernel(Kernel, frozen=True):
    pages: Pages
    k: Runs
    v: Runs
    bias_stride: int = 0

    name = "store_keys"

    @property
    def tile_heads(self) -> int:
        return triton.next_power_of_2(self.pages.heads)

    @property
    def tile_biases(self) -> int:
        return triton.next_power_of_2(self.pages.bias_rows)

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        return (sizes.rows,)


@StoreKernel.runs
@kernel
def _store(
    K: tl.constexpr, rows: Int, segments: Pointer, owners: Pointer, offset: Int, k: Pointer, v: Pointer,
    key_bias: Pointer,
) -> None:  # fmt: skip
    row, head = tl.program_id(0), tl.arange(0, K.tile_heads)[:, None]
    span, position = span_of_row(segments, owners, row, rows)
    keys, values = entries(K.pages, span, offset, head, position)
    _copy(keys, at(K.k, k, row, head), head < K.pages.heads, K.pages.size, K.pages.tile)
    _copy(values, at(K.v, v, row, head), head < K.pages.heads, K.pages.value_size, K.pages.value_tile)
    if key_bias is not None:
        query_head = tl.arange(0, K.tile_biases)
        live = query_head < K.pages.bias_rows
        own = load(typed(key_bias, "float32") + row * K.bias_stride + query_head, live)
        tl.store(key_biases(K.pages, span, offset, query_head, position), own, live)


@triton.jit
def _copy(y: Pointer, x: Pointer, live: Block, size: tl.constexpr, tile: tl.constexpr) -> None:
    col = tl.arange(0, tile)[None, :]
    store(y + col, load(x + col, live & (col < size)), live & (col < size))
