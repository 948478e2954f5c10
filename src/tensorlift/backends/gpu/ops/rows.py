"""Any formulas over [rows, cols], whose rows are contiguous: both passes of SwiGLU, the norms and softmax."""

from collections.abc import Callable
from functools import cache

import triton
import triton.language as tl
from torch import Tensor

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.gpu.formulas import Binding, evaluate, fold_rows, load_tiles
from tensorlift.backends.gpu.maths import Block, Int, Many, kernel, store, tile_for
from tensorlift.backends.gpu.ops.arrays import array, at, launch
from tensorlift.plan.formula import Outputs

_TILE_ELEMENTS = 2048


def _launch(function: triton.JITFunction, like: Tensor, programs: int | None = None, /, **named: object) -> None:
    """The kernel also takes the `rows` and `cols` of `like`, and a tile's HEIGHT and WIDTH."""
    rows, cols = like.shape
    width = tile_for(cols, _TILE_ELEMENTS)
    height = _TILE_ELEMENTS // width
    grid = (programs or ceil_div(rows, height),)
    launch(function, like.device, grid, rows=rows, cols=cols, HEIGHT=height, WIDTH=width, **named)


def over_rows(like: str, **constants: object) -> Callable[[triton.JITFunction], Callable[..., None]]:
    """Calling the kernel by keyword launches it over the rows of its argument `like`."""
    return lambda function: lambda **named: _launch(function, named[like], **named, **constants)


@triton.jit
def own_rows(rows: Int, height: tl.constexpr) -> tuple[Block, Block]:
    row = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    return row, row < rows


@triton.jit
def columns(start: Int, cols: Int, live: Block, width: tl.constexpr) -> tuple[Block, Block]:
    col = start + tl.arange(0, width)[None, :]
    return col, live & (col < cols)


def row_op(outputs: Outputs, **operands: Tensor | float | None) -> None:
    """Of an output that is summed over the rows, each program adds to its own row."""
    tensors = {name: x for name, x in operands.items() if isinstance(x, Tensor)}
    numbers = {name: x for name, x in operands.items() if isinstance(x, float)}
    stored = {name: tensors.pop(name) for name in outputs.formulas if name in tensors and name not in outputs.summed}
    summed = {name: tensors.pop(name) for name in outputs.summed if name in tensors}
    like = next(x for x in tensors.values() if x.dim() == 2)
    _launch(
        _row_op,
        like,
        min(map(len, summed.values()), default=None),
        B=_binding(outputs, (*stored, *summed), (*tensors, *numbers)),
        stored=tuple(map(array, stored.values())),
        summed=tuple(map(array, summed.values())),
        arrays=tuple(array(x.expand_as(like) if x.dim() == 1 else x) for x in tensors.values()),
        numbers=tuple(numbers.values()),
    )


@cache
def _binding(outputs: Outputs, written: tuple[str, ...], inputs: tuple[str, ...]) -> Binding:
    return Binding(outputs.joined(written), results=inputs)


@kernel
def _row_op(
    B: tl.constexpr, rows: Int, cols: Int, stored: Many, summed: Many, arrays: Many, numbers: Many,
    HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    for top in range(tl.program_id(0) * HEIGHT, rows, tl.num_programs(0) * HEIGHT):
        row = top + tl.arange(0, HEIGHT)[:, None]
        sources = ()  # type: Many
        for n in tl.static_range(len(arrays)):
            sources += (at(arrays[n], row),)
        for n in tl.static_range(len(numbers)):
            sources += (tl.zeros(row.shape, tl.float32) + numbers[n],)
        folds = fold_rows(B, sources, row < rows, cols, WIDTH)
        for start in range(0, cols, WIDTH):
            col, mask = columns(start, cols, row < rows, WIDTH)
            values = evaluate(B, load_tiles(sources, col, mask), folds, cols)
            for m in tl.static_range(len(stored)):
                store(at(stored[m], row, col), values[m], mask)
            for m in tl.static_range(len(summed)):
                share = tl.sum(tl.where(mask, values[len(stored) + m], 0), 0, keep_dims=True)
                tl.atomic_add(at(summed[m], tl.program_id(0), col), share, col < cols, sem="relaxed")
