"""Norms, softmax and folds. The same kernel prepares a matmul's rows, fusing its norm with the cast and rotation."""

from typing import Any

import triton
import triton.language as tl

from tensorlift.backends.gpu.kernels.base import Counts, Kernel, Runs, at
from tensorlift.backends.gpu.maths import (
    INF,
    Block,
    Int,
    Many,
    Pointer,
    dot,
    kernel,
    load,
    store,
    tile_for,
    tiles,
    typed,
)
from tensorlift.weights.quantised import BLOCK

_TILE_ELEMENTS = 4096
_BLOCK = tl.constexpr(BLOCK)


class RowKernel(Kernel, frozen=True):
    """Each group of x gives `width` values of `dtype`, padded with zeros.

    `others` are a weight and a bias, and then a quantised matrix's factors and rotation, where there are such.
    """

    kind: str  # that of a RowOp, or "copy"
    x: Runs
    width: int
    eps: float = 0.0
    weighted: bool = False
    biased: bool = False
    dtype: str = "float32"
    rotates: bool = False

    @property
    def name(self) -> str:
        names = {"copy": "prepare", "l2": "l2_norm", "rms": "rms_norm", "layer": "layer_norm"}
        return names.get(self.kind, self.kind) + "_rotate" * self.rotates

    @property
    def function(self) -> Any:
        return _rows

    @property
    def tile_cols(self) -> int:
        return tile_for(max(self.x.size, self.width), _TILE_ELEMENTS)

    @property
    def tile_rows(self) -> int:
        return _TILE_ELEMENTS // self.tile_cols

    def grid(self, counts: Counts) -> tuple[int, ...]:
        return (tiles(counts.rows * self.x.groups, self.tile_rows),)


@triton.jit
def fold(kind: tl.constexpr, x: Pointer, live: Block, cols: Int, centre: Block, tile: tl.constexpr) -> Block:
    """Over the rows that start at x [R, 1]: the "amax", the "sum", or that of (x − centre)'s "square" or "exp"."""
    total = tl.full(live.shape, -INF if kind == "amax" else 0, tl.float32)
    for start in range(0, cols, tile):
        col = start + tl.arange(0, tile)[None, :]
        value = load(x + col, live & (col < cols)) - centre
        if kind == "amax":
            peak = tl.max(tl.where(col < cols, value, -INF), 1, keep_dims=True)
            # A maximum passes over NaN, and a sum does not.
            spoilt = tl.sum(tl.where(value != value, value, 0), 1, keep_dims=True)
            total = tl.where(total < peak, peak, total) + spoilt
        else:
            value = tl.exp(value) if kind == "exp" else value * value if kind == "square" else value
            total += tl.sum(tl.where(col < cols, value, 0), 1, keep_dims=True)
    return total


@triton.jit
def _moments(K: tl.constexpr, x: Pointer, live: Block) -> tuple[Block, Block]:
    """What is subtracted from a row, and what it is then multiplied by."""
    centre, scale = tl.zeros(live.shape, tl.float32), tl.full(live.shape, 1, tl.float32)
    if K.kind == "softmax":
        centre = fold("amax", x, live, K.x.size, centre, K.tile_cols)
        scale /= fold("exp", x, live, K.x.size, centre, K.tile_cols)
    elif K.kind != "copy":
        if K.kind == "layer":
            centre = fold("sum", x, live, K.x.size, centre, K.tile_cols) / K.x.size
        squares = fold("square", x, live, K.x.size, centre, K.tile_cols)
        scale = tl.rsqrt((squares if K.kind == "l2" else squares / K.x.size) + K.eps)
    return centre, scale


@triton.jit
def rotation_at(rotation: Pointer) -> Block:
    index = tl.arange(0, _BLOCK)
    return tl.load(typed(rotation, "float32") + index[:, None] * _BLOCK + index[None, :])


@kernel
def _rows(K: tl.constexpr, rows: Int, y: Pointer, x: Pointer, others: Many) -> None:
    run = tl.program_id(0) * K.tile_rows + tl.arange(0, K.tile_rows)[:, None]
    live = run < rows * K.x.groups
    source, target = at(K.x, x, run // K.x.groups, run % K.x.groups), typed(y, K.dtype) + run * K.width
    if K.kind == "sum" or K.kind == "amax":
        tl.store(target, fold(K.kind, source, live, K.x.size, 0.0, K.tile_cols), live)
    else:
        centre, scale = _moments(K, source, live)
        for start in range(0, K.width, K.tile_cols):
            col = start + tl.arange(0, K.tile_cols)[None, :]
            exists = col < K.x.size
            value = load(source + col, live & exists) - centre
            value = (tl.exp(value) if K.kind == "softmax" else value) * scale
            if K.weighted:
                value *= load(typed(others[0], "float32") + col, exists)
            if K.biased:
                value += load(typed(others[1 if K.weighted else 0], "float32") + col, exists)
            value = tl.where(exists, value, 0)
            if K.rotates:
                value *= load(typed(others[-2], "float32") + col, exists)
                groups = tl.reshape(value, (K.tile_rows * K.tile_cols // _BLOCK, _BLOCK))
                value = tl.reshape(dot(groups, rotation_at(others[-1])), value.shape)
            store(target + col, value, live & (col < K.width))
