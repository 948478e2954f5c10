"""Matmuls over rows that are sorted by expert. Expert e has rows bounds[e] to bounds[e + 1]."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.gpu.kernels.routing import expert_tile
from tensorlift.backends.gpu.maths import Block, Int, Many, dot, kernel, store, tile_for
from tensorlift.backends.gpu.ops.arrays import Array, array, at, launch

_HEIGHT, _DEPTH = tl.constexpr(64), tl.constexpr(32)
_MOST_WIDTH = 128


class _Factors(NamedTuple):
    rows: Array
    stack: Array
    depth: Int


def grouped_matmul(
    y: Tensor, rows: Sequence[Tensor], stacks: Sequence[Tensor], places: Sequence[Mapping[int, int]], bounds: Tensor
) -> None:
    """y = Σ rows·matrix, over stacks [S, depth, cols]. `places` say where each stack has each expert's matrix."""
    count, cols = len(bounds) - 1, y.shape[1]
    table = bounds.new_tensor([[place.get(expert, -1) for expert in range(count)] for place in places])
    terms = tuple(_Factors(array(x), array(stack), x.shape[1]) for x, stack in zip(rows, stacks, strict=True))
    width = tile_for(cols, _MOST_WIDTH)
    grid = min(len(y), count + len(y) // _HEIGHT.value), ceil_div(cols, width)
    sizes = dict(count=count, cols=cols, EXPERTS=tile_for(count), WIDTH=width)
    launch(_matmul, y.device, grid, y=y, terms=terms, places=table, bounds=bounds, **sizes)


@triton.jit
def _add_term(total: Block, term: _Factors, place: Int, row: Block, live: Block, col: Block, cols: Int) -> Block:
    for start in range(0, tl.where(place < 0, 0, term.depth), _DEPTH):
        step = start + tl.arange(0, _DEPTH)
        x = tl.load(at(term.rows, row, step[None, :]), live & (step[None, :] < term.depth), 0.0)
        matrix = tl.load(at(term.stack, place, step[:, None], col), (step[:, None] < term.depth) & (col < cols), 0.0)
        total = dot(x, matrix, total)
    return total


@kernel
def _matmul(
    y: Array,
    terms: Many,
    places: Array,
    bounds: Array,
    count: Int,
    cols: Int,
    EXPERTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    every = tl.arange(0, EXPERTS)
    sizes = tl.load(at(bounds, every + 1), every < count, 0) - tl.load(at(bounds, every), every < count, 0)
    expert, place, live = expert_tile(sizes.to(tl.int32), tl.program_id(0), _HEIGHT)
    if expert < count:
        row, col = tl.load(at(bounds, expert)) + place, tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
        total = tl.zeros((_HEIGHT, WIDTH), tl.float32)
        for n in tl.static_range(len(terms)):
            total = _add_term(total, terms[n], tl.load(at(places, n, expert)), row, live, col, cols)
        store(at(y, row, col), total, live & (col < cols))


def grouped_outer(y: Tensor, dy: Tensor, x: Tensor, spans: Sequence[tuple[int, int]]) -> None:
    """y [S, O, I] at s = dyᵀ·x over the rows of span s."""
    count, outputs, inputs = y.shape
    height, width = tile_for(outputs, _HEIGHT.value), tile_for(inputs, _MOST_WIDTH)
    grid = count, ceil_div(outputs, height), ceil_div(inputs, width)
    sizes = dict(outputs=outputs, inputs=inputs, HEIGHT=height, WIDTH=width)
    launch(_outer, y.device, grid, y=y, dy=dy, x=x, spans=y.new_tensor(spans, dtype=torch.int64), **sizes)


@kernel
def _outer(
    y: Array, dy: Array, x: Array, spans: Array, outputs: Int, inputs: Int, HEIGHT: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    output = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    col, end = tl.program_id(2) * WIDTH + tl.arange(0, WIDTH)[None, :], tl.load(at(spans, tl.program_id(0), 1))
    total = tl.zeros((HEIGHT, WIDTH), tl.float32)
    for top in range(tl.load(at(spans, tl.program_id(0), 0)), end, _DEPTH):
        row = top + tl.arange(0, _DEPTH)
        gradient = tl.load(at(dy, row[None, :], output), (row[None, :] < end) & (output < outputs), 0.0)
        total = dot(gradient, tl.load(at(x, row[:, None], col), (row[:, None] < end) & (col < inputs), 0.0), total)
    store(at(y, tl.program_id(0), output, col), total, (output < outputs) & (col < inputs))
