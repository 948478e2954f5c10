"""The cache of keys and values."""

import msgspec
import triton
import triton.language as tl

from tensorlift.backends.gpu.kernels.base import Kernel, PassSizes, Runs, at, span_of_row
from tensorlift.backends.gpu.maths import Block, Int, Pointer, kernel, load, store, tile_for, typed
from tensorlift.backends.image import PAGE_TOKENS
from tensorlift.backends.segment import Segment


class Pages(msgspec.Struct, frozen=True):
    """A layer's part of a page: keys [heads, tokens, size], and then values likewise."""

    dtype: str
    pool: int
    heads: int
    size: int
    value_size: int
    tokens: int = PAGE_TOKENS

    @property
    def bytes(self) -> int:
        return self.tokens * self.heads * (self.size + self.value_size) * (4 if self.dtype == "float32" else 2)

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
def entries(P: tl.constexpr, span: Segment, offset: Int, head: Int, position: Int) -> tuple[Pointer, Pointer]:
    """Where a position's key and value start."""
    table = typed(tl.load(span.pools + P.pool), "int64")
    page = tl.multiple_of(typed(tl.load(table + position // P.tokens) + offset, P.dtype), 16)
    slot = head * P.tokens + position % P.tokens
    return page + slot * P.size, page + P.heads * P.tokens * P.size + slot * P.value_size


class StoreKernel(Kernel, frozen=True):
    pages: Pages
    k: Runs
    v: Runs

    name = "store_keys"

    @property
    def tile_heads(self) -> int:
        return triton.next_power_of_2(self.pages.heads)

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        return (sizes.rows,)


@StoreKernel.runs
@kernel
def _store(K: tl.constexpr, rows: Int, segments: Pointer, owners: Pointer, offset: Int, k: Pointer, v: Pointer) -> None:
    row, head = tl.program_id(0), tl.arange(0, K.tile_heads)[:, None]
    span, position = span_of_row(segments, owners, row, rows)
    keys, values = entries(K.pages, span, offset, head, position)
    _copy(keys, at(K.k, k, row, head), head < K.pages.heads, K.pages.size, K.pages.tile)
    _copy(values, at(K.v, v, row, head), head < K.pages.heads, K.pages.value_size, K.pages.value_tile)


@triton.jit
def _copy(y: Pointer, x: Pointer, live: Block, size: tl.constexpr, tile: tl.constexpr) -> None:
    col = tl.arange(0, tile)[None, :]
    store(y + col, load(x + col, live & (col < size)), live & (col < size))
