"""Choosing experts, and bringing each one's rows together."""

import triton
import triton.language as tl

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.gpu.kernels.base import Kernel, PassSizes, Runs, at
from tensorlift.backends.gpu.kernels.pointwise import ElementKernel, own_tile
from tensorlift.backends.gpu.maths import INF, Block, Int, Pointer, kernel, load, tile_for, typed

# A program holds all of a row's candidates in its registers.
MOST_CANDIDATES = 1 << 14
_TILE_ELEMENTS = 1024


@triton.jit
def first_best(x: Block, free: Block) -> Block:
    """In each row, the first of the largest that are still free. NaN counts as the largest, as in PyTorch."""
    x, col = tl.where(x != x, INF, x), tl.arange(0, x.shape[1])[None, :]
    peak = tl.max(tl.where(free, x, -INF), 1, keep_dims=True)
    return tl.min(tl.where(free & (x == peak), col, x.shape[1]), 1, keep_dims=True)


class Choosing(Kernel, frozen=True):
    x: Runs
    count: int

    @property
    def tile_cols(self) -> int:
        return tile_for(self.x.size)

    @property
    def tile_rows(self) -> int:
        return max(1, _TILE_ELEMENTS // self.tile_cols)


class TopKKernel(Choosing, frozen=True):
    name = "top_k"

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        return (ceil_div(sizes.rows * self.x.groups, self.tile_rows),)


@TopKKernel.runs
@kernel
def _top_k(K: tl.constexpr, rows: Int, y: Pointer, x: Pointer) -> None:
    run = tl.program_id(0) * K.tile_rows + tl.arange(0, K.tile_rows)[:, None]
    live, col = run < rows * K.x.groups, tl.arange(0, K.tile_cols)[None, :]
    free = live & (col < K.x.size)
    scores = load(at(K.x, x, run // K.x.groups, run % K.x.groups) + col, free)
    for place in range(K.count):
        best = first_best(scores, free)
        tl.store(typed(y, "int32") + run * K.count + place, best, live)
        free &= col != best


class GatherKernel(ElementKernel, frozen=True):
    x: Runs
    indices: Runs

    name = "gather"


@GatherKernel.runs
@kernel
def _gather(K: tl.constexpr, rows: Int, y: Pointer, x: Pointer, indices: Pointer) -> None:
    row, col, mask = own_tile(rows, K.width)
    group = col // K.indices.size
    index = tl.load(at(K.indices, typed(indices, "int32"), row, group) + col % K.indices.size, mask, 0)
    tl.store(y + row * K.width + col, load(at(K.x, x, row, group) + index, mask), mask)


class SortKernel(Kernel, frozen=True):
    """Writes int32: how many of the pass's runs chose each expert, and then a list of those runs for each."""

    ids: Runs
    experts: int
    tile: int = 512

    name = "sort_by_expert"

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        return (self.experts,)


@SortKernel.runs
@kernel
def _sort(K: tl.constexpr, rows: Int, y: Pointer, ids: Pointer) -> None:
    expert, runs, counts, count = tl.program_id(0), rows * K.ids.groups, typed(y, "int32"), 0
    for start in range(0, runs, K.tile):
        run = start + tl.arange(0, K.tile)
        choices = at(K.ids, typed(ids, "int32"), run // K.ids.groups, run % K.ids.groups)
        chose = tl.load(choices, run < runs, -1) == expert
        tl.store(counts + K.experts + expert * runs + count + tl.cumsum(chose.to(tl.int32), 0) - 1, run, chose)
        count += tl.sum(chose.to(tl.int32))
    tl.store(counts + expert, count)


@triton.jit
def expert_tile(sizes: Block, tile: Int, height: tl.constexpr) -> tuple[Int, Block, Block]:
    """Tiles cover one expert's rows after another's. Gives this one's expert, its places [height, 1] among that
    expert's rows, and which of them exist. Past the last tile, the expert is len(sizes).
    """
    needed, candidate = tl.cdiv(sizes, height), tl.arange(0, sizes.shape[0])
    expert = tl.sum((tl.cumsum(needed, 0) <= tile).to(tl.int32))
    place = (tile - tl.sum(tl.where(candidate < expert, needed, 0))) * height + tl.arange(0, height)[:, None]
    return expert, place, place < tl.sum(tl.where(candidate == expert, sizes, 0))
