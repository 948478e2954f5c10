"""Formulas with folds. The same kernel stages a matmul's rows, fusing its norm with the cast and rotation."""

import triton
import triton.language as tl

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.gpu.formulas import Binding, evaluate, fold_rows, load_tiles, operand
from tensorlift.backends.gpu.kernels.base import Kernel, PassSizes, at
from tensorlift.backends.gpu.maths import Block, Int, Many, Pointer, dot, kernel, load, store, tile_for, typed
from tensorlift.weights.quantised import BLOCK

_TILE_ELEMENTS = 4096
_BLOCK = tl.constexpr(BLOCK)


class RowKernel(Kernel, frozen=True):
    """Each of a token's groups of `cols` gives `width` values of `dtype`, padded with zeros."""

    binding: Binding
    groups: int
    cols: int
    width: int
    dtype: str = "float32"
    rotates: bool = False

    @property
    def name(self) -> str:
        return (self.binding.formula.name if self.binding.formula.has_folds else "stage") + "_rotate" * self.rotates

    @property
    def tile_cols(self) -> int:
        return tile_for(max(self.cols, self.width), _TILE_ELEMENTS)

    @property
    def tile_rows(self) -> int:
        return _TILE_ELEMENTS // self.tile_cols

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        return (ceil_div(sizes.rows * self.groups, self.tile_rows),)


@triton.jit
def rotation_at(rotation: Pointer) -> Block:
    index = tl.arange(0, _BLOCK)
    return tl.load(typed(rotation, "float32") + index[:, None] * _BLOCK + index[None, :])


@RowKernel.runs
@kernel
def _rows(K: tl.constexpr, rows: Int, y: Pointer, operands: Many, factors: Pointer, rotation: Pointer) -> None:
    run = tl.program_id(0) * K.tile_rows + tl.arange(0, K.tile_rows)[:, None]
    live, target = run < rows * K.groups, typed(y, K.dtype) + run * K.width
    sources = ()  # type: Many
    for n in tl.static_range(len(operands)):
        sources += (at(operand(K.binding, n), typed(operands[n], "float32"), run // K.groups, run % K.groups),)
    folds = fold_rows(K.binding, sources, live, K.cols, K.tile_cols)
    for start in range(0, K.width, K.tile_cols):
        col = start + tl.arange(0, K.tile_cols)[None, :]
        exists = col < K.cols
        value = tl.where(live & exists, evaluate(K.binding, load_tiles(sources, col, live & exists), folds, K.cols), 0)
        if K.rotates:
            value *= load(typed(factors, "float32") + col, exists)
            blocks = tl.reshape(value, (K.tile_rows * K.tile_cols // _BLOCK, _BLOCK))
            value = tl.reshape(dot(blocks, rotation_at(rotation)), (K.tile_rows, K.tile_cols))
        store(target + col, value, live & (col < K.width))
