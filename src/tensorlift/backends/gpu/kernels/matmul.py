"""Matmuls with their epilogues, for dense layers and for experts, and lookups in the same matrices."""

import triton
import triton.language as tl

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.gpu.formulas import Binding
from tensorlift.backends.gpu.kernels.base import Kernel, PassSizes, Runs, at
from tensorlift.backends.gpu.kernels.pointwise import epilogue
from tensorlift.backends.gpu.kernels.routing import expert_tile
from tensorlift.backends.gpu.kernels.rows import rotation_at
from tensorlift.backends.gpu.layout import Layout
from tensorlift.backends.gpu.maths import Block, Int, Many, Pointer, dot, kernel, load, rounded, tile_for, typed
from tensorlift.plan.formula import X
from tensorlift.weights.quantised import BLOCK

_BLOCK = tl.constexpr(BLOCK)
# With fewer outputs than this, only the narrowest tiles give every multiprocessor work.
_MANY_OUTPUTS = 8192
# Tiles shrink no further for more products than this, so their stages would outgrow shared memory.
_MOST_STAGED_PRODUCTS = 4


@triton.jit
def _weights(W: tl.constexpr, matrices: Pointer, row: Block, live: Block, start: Int, depth: tl.constexpr) -> Block:
    """[rows, depth] of the stored rows `row` [N, 1]: as they are, or as scale·(code − zero) in float32."""
    first = row.to(tl.int64)
    if W.bits is None:
        col = start + tl.arange(0, depth)[None, :]
        return tl.load(typed(matrices, W.dtype) + first * W.depth + col, live & (col < W.depth), 0.0)
    else:
        byte = start // (8 // W.bits) + tl.arange(0, depth * W.bits // 8)[None, :]
        stored = matrices + first * W.row_bytes
        codes = tl.load(stored + byte, live & (byte < W.code_bytes), 0)
        if W.bits == 4:
            codes = tl.interleave(codes & 15, codes >> 4)
        group = start // _BLOCK + tl.arange(0, depth // _BLOCK)[None, :]
        scales = load(typed(stored + W.code_bytes, "bfloat16") + group, live & (group < W.groups))
        levels = tl.reshape(codes.to(tl.float32) - W.zero, (row.shape[0], depth // _BLOCK, _BLOCK))
        return tl.reshape(levels * scales[:, :, None], (row.shape[0], depth))


class MatmulKernel(Kernel, frozen=True):
    """x holds rows that a RowKernel staged. If `routed`, `order` holds the results of a SortKernel."""

    weights: Layout
    x: Runs
    epilogue: Binding
    routed: bool = False

    has_long_form = True

    @property
    def name(self) -> str:
        weights = f"int{self.weights.bits}" if self.weights.bits else self.weights.dtype
        return "expert_" * self.routed + f"matmul_{weights}" + "_map" * (self.epilogue.formula != X)

    @property
    def _shrink(self) -> int:
        """Each product has its own sums and its own stages in shared memory."""
        return triton.next_power_of_2(self.weights.products)

    @property
    def _is_wide(self) -> bool:
        return self.weights.row_type == "float32"

    @property
    def tile_rows(self) -> int:
        return (64 if self.routed or self._is_wide else 128) if self.is_long else 16

    @property
    def tile_outputs(self) -> int:
        if self.is_long:
            return tile_for(self.weights.outputs, max(16, (64 if self._is_wide else 128) // self._shrink))
        return 32 if self.weights.outputs >= _MANY_OUTPUTS else 16

    @property
    def tile_depth(self) -> int:
        most = 64 if self.is_long else max(64, 256 // self._shrink)
        return tile_for(self.x.size, most // 2 if self._is_wide else most)

    @property
    def tile_experts(self) -> int:
        return tile_for(self.weights.experts)

    @property
    def options(self) -> dict[str, int]:
        stages = 1 if self.weights.products > _MOST_STAGED_PRODUCTS else 3 if self.is_long else 4
        return {"num_warps": 8 if self.tile_rows == 128 else 4, "num_stages": stages}

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        runs = sizes.rows * self.x.groups
        # Each expert that has rows may leave a tile partly empty.
        down = (
            min(runs, self.weights.experts + runs // self.tile_rows) if self.routed else ceil_div(runs, self.tile_rows)
        )
        return down, ceil_div(self.weights.outputs, self.tile_outputs)


@MatmulKernel.runs
@kernel
def _matmul(
    K: tl.constexpr, rows: Int, y: Pointer, x: Pointer, matrices: Pointer, order: Pointer, operands: Many
) -> None:
    W: tl.constexpr = K.weights
    products: tl.constexpr = W.products
    if K.routed:
        counts = typed(order, "int32")
        candidate = tl.arange(0, K.tile_experts)
        sizes = tl.load(counts + candidate, candidate < W.experts, 0)
        expert, place, live = expert_tile(sizes, tl.program_id(0), K.tile_rows)
        if expert >= W.experts:
            return
        run = tl.load(counts + W.experts + expert * rows * K.x.groups + place, live, 0)
    else:
        expert, run = 0, tl.program_id(0) * K.tile_rows + tl.arange(0, K.tile_rows)[:, None]
        live = run < rows * K.x.groups
    row, group = run // K.x.groups, run % K.x.groups
    source = at(K.x, typed(x, W.row_type), row, group)
    output = tl.program_id(1) * K.tile_outputs + tl.arange(0, K.tile_outputs)
    totals = ()  # type: Many
    for _ in tl.static_range(products):
        totals += (tl.full((K.tile_rows, K.tile_outputs), 0, tl.float32),)
    for start in range(0, K.x.size, K.tile_depth):
        col = start + tl.arange(0, K.tile_depth)[None, :]
        factors = tl.load(source + col, live & (col < K.x.size), 0.0)
        sums = ()  # type: Many
        for n in tl.static_range(products):
            stored = (expert * W.products + n) * W.outputs + output[:, None]
            weights = _weights(W, matrices, stored, output[:, None] < W.outputs, start, K.tile_depth)
            sums += (dot(factors, tl.trans(rounded(weights, factors.dtype)), totals[n]),)
        totals = sums
    mask, col = live & (output[None, :] < W.outputs), group * W.outputs + output[None, :]
    result = epilogue(K.epilogue, totals, operands, row, col, mask)
    tl.store(y + row * (K.x.groups * W.outputs) + col, result, mask)


class LookupKernel(Kernel, frozen=True):
    table: Layout
    ids: Runs
    tile_rows: int = 16

    name = "lookup"

    @property
    def tile_cols(self) -> int:
        return BLOCK if self.table.bits else tile_for(self.table.depth, 256)

    def grid(self, sizes: PassSizes) -> tuple[int, ...]:
        return ceil_div(sizes.rows * self.ids.size, self.tile_rows), ceil_div(self.table.depth, self.tile_cols)


@LookupKernel.runs
@kernel
def _lookup(
    K: tl.constexpr, rows: Int, y: Pointer, ids: Pointer, table: Pointer, factors: Pointer, rotation: Pointer
) -> None:
    run = tl.program_id(0) * K.tile_rows + tl.arange(0, K.tile_rows)[:, None]
    live, start = run < rows * K.ids.size, tl.program_id(1) * K.tile_cols
    col = start + tl.arange(0, K.tile_cols)[None, :]
    row = tl.load(at(K.ids, typed(ids, "int32"), run // K.ids.size, 0) + run % K.ids.size, live, 0)
    value = _weights(K.table, table, row, live, start, K.tile_cols).to(tl.float32)
    if K.table.bits is not None:
        value = dot(value, tl.trans(rotation_at(rotation))) * tl.load(typed(factors, "float32") + col)
    tl.store(y + run * K.table.depth + col, value, live & (col < K.table.depth))
