"""SwiGLU, the norms and softmax on [rows, cols], whose rows are contiguous."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from tensorlift.backends.gpu.maths import (
    INF,
    Block,
    Float,
    Int,
    Pointer,
    kernel,
    load,
    silu_slope,
    store,
    tile_for,
    tiles,
)
from tensorlift.backends.gpu.ops.arrays import Array, at, launch

_TILE_ELEMENTS = 2048


def launch_rows(function: Any, like: Tensor, *arguments: Any, programs: int | None = None) -> None:
    """The kernel takes the rows and columns of `like` first, and a tile's HEIGHT and WIDTH last."""
    rows, cols = like.shape
    width = tile_for(cols, _TILE_ELEMENTS)
    height = _TILE_ELEMENTS // width
    launch(function, (programs or tiles(rows, height),), rows, cols, *arguments, HEIGHT=height, WIDTH=width)


@triton.jit
def own_rows(rows: Int, height: tl.constexpr) -> tuple[Block, Block]:
    row = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    return row, row < rows


@triton.jit
def columns(start: Int, cols: Int, live: Block, width: tl.constexpr) -> tuple[Block, Block]:
    col = start + tl.arange(0, width)[None, :]
    return col, live & (col < cols)


@triton.jit
def row_dot(left: Pointer, right: Pointer, live: Block, cols: Int, width: tl.constexpr) -> Block:
    total = tl.zeros(live.shape, tl.float32)
    for start in range(0, cols, width):
        col, mask = columns(start, cols, live, width)
        total += tl.sum(load(left + col, mask) * load(right + col, mask), 1, keep_dims=True)
    return total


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


def swiglu(y: Tensor, gate: Tensor, up: Tensor) -> None:
    launch_rows(_swiglu, y, y, gate, up)


@kernel
def _swiglu(rows: Int, cols: Int, y: Array, gate: Array, up: Array, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> None:
    row, live = own_rows(rows, HEIGHT)
    for start in range(0, cols, WIDTH):
        col, mask = columns(start, cols, live, WIDTH)
        x = load(at(gate, row, col), mask)
        store(at(y, row, col), x * tl.sigmoid(x) * load(at(up, row, col), mask), mask)


def swiglu_backward(dgate: Tensor | None, dup: Tensor | None, dy: Tensor, gate: Tensor, up: Tensor | None) -> None:
    launch_rows(_swiglu_backward, dy, dgate, dup, dy, gate, up)


@kernel
def _swiglu_backward(
    rows: Int, cols: Int, dgate: Array, dup: Array, dy: Array, gate: Array, up: Array, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, live = own_rows(rows, HEIGHT)
    for start in range(0, cols, WIDTH):
        col, mask = columns(start, cols, live, WIDTH)
        x, gradient = load(at(gate, row, col), mask), load(at(dy, row, col), mask)
        if dgate is not None:
            store(at(dgate, row, col), gradient * load(at(up, row, col), mask) * silu_slope(x), mask)
        if dup is not None:
            store(at(dup, row, col), gradient * x * tl.sigmoid(x), mask)


def norm(y: Tensor, x: Tensor, weight: Tensor | None, *constants: float) -> None:
    """y = x/√(per_col·Σx² + eps)·(offset + weight)."""
    launch_rows(_norm, x, y, x, weight, *constants)


@triton.jit
def _weighted(x: Block, weight: Array, offset: Float, col: Block, cols: Int) -> Block:
    if weight is not None:
        x *= offset + load(at(weight, col), col < cols)
    return x


@kernel
def _norm(
    rows: Int, cols: Int, y: Array, x: Array, weight: Array, per_col: Float, eps: Float, offset: Float,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    row, live = own_rows(rows, HEIGHT)
    scale = tl.rsqrt(per_col * fold("square", at(x, row), live, cols, 0.0, WIDTH) + eps)
    for start in range(0, cols, WIDTH):
        col, mask = columns(start, cols, live, WIDTH)
        store(at(y, row, col), _weighted(load(at(x, row, col), mask) * scale, weight, offset, col, cols), mask)


def norm_backward(
    dx: Tensor | None, dy: Tensor, x: Tensor, dweights: Tensor | None, weight: Tensor | None, *constants: float
) -> None:
    """Each program adds to its own row of `dweights`."""
    programs = None if dweights is None else len(dweights)
    launch_rows(_norm_backward, x, dx, dy, x, dweights, weight, *constants, programs=programs)


@kernel
def _norm_backward(
    rows: Int, cols: Int, dx: Array, dy: Array, x: Array, dweights: Array, weight: Array, per_col: Float, eps: Float,
    offset: Float, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    for top in range(tl.program_id(0) * HEIGHT, rows, tl.num_programs(0) * HEIGHT):
        row = top + tl.arange(0, HEIGHT)[:, None]
        scale = tl.rsqrt(per_col * fold("square", at(x, row), row < rows, cols, 0.0, WIDTH) + eps)
        along = tl.zeros(row.shape, tl.float32)
        if dx is not None:
            for start in range(0, cols, WIDTH):
                col, mask = columns(start, cols, row < rows, WIDTH)
                weighted = _weighted(load(at(dy, row, col), mask), weight, offset, col, cols)
                along += tl.sum(weighted * load(at(x, row, col), mask), 1, keep_dims=True)
        for start in range(0, cols, WIDTH):
            col, mask = columns(start, cols, row < rows, WIDTH)
            gradient, normed = load(at(dy, row, col), mask), load(at(x, row, col), mask) * scale
            if dx is not None:
                weighted = _weighted(gradient, weight, offset, col, cols)
                store(at(dx, row, col), (weighted - normed * (along * scale * per_col)) * scale, mask)
            if dweights is not None:
                share = tl.sum(tl.where(mask, gradient * normed, 0), 0, keep_dims=True)
                tl.atomic_add(at(dweights, tl.program_id(0), col), share, col < cols, sem="relaxed")


def softmax(y: Tensor, x: Tensor) -> None:
    launch_rows(_softmax, x, y, x)


@kernel
def _softmax(rows: Int, cols: Int, y: Array, x: Array, HEIGHT: tl.constexpr, WIDTH: tl.constexpr) -> None:
    row, live = own_rows(rows, HEIGHT)
    peak = fold("amax", at(x, row), live, cols, 0.0, WIDTH)
    total = fold("exp", at(x, row), live, cols, peak, WIDTH)
    for start in range(0, cols, WIDTH):
        col, mask = columns(start, cols, live, WIDTH)
        store(at(y, row, col), tl.exp(load(at(x, row, col), mask) - peak) / total, mask)


def softmax_backward(dx: Tensor, dy: Tensor, y: Tensor) -> None:
    launch_rows(_softmax_backward, y, dx, dy, y)


@kernel
def _softmax_backward(
    rows: Int, cols: Int, dx: Array, dy: Array, y: Array, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    row, live = own_rows(rows, HEIGHT)
    mean = row_dot(at(dy, row), at(y, row), live, cols, WIDTH)
    for start in range(0, cols, WIDTH):
        col, mask = columns(start, cols, live, WIDTH)
        store(at(dx, row, col), (load(at(dy, row, col), mask) - mean) * load(at(y, row, col), mask), mask)
