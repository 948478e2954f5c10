"""Matmul over packed weights, with a norm before it and any formula after it."""

from dataclasses import dataclass

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import compute, narrowed
from tensorlift.backends.cpu.kernels.rows import normalise
from tensorlift.backends.cpu.kernels.tile import Tile, row_stride, row_type
from tensorlift.backends.cpu.values import SIZES, Int, Pointer, Variable
from tensorlift.plan.formula import COPY, Formula
from tensorlift.plan.steps import RowOp
from tensorlift.weights.packing import Panels

# A block of rows stays in the second-level cache while all the panels stream past it.
BLOCK_BYTES = 256 << 10
# With fewer rows to a block, reading the weights once per block would take longer than multiplying by them.
MIN_BLOCK_TILES = 8
# How far ahead of a single tile, which runs at the speed of memory, the weights are asked for.
STREAM_AHEAD_BYTES = 2048


@dataclass(frozen=True)
class MatmulKernel:
    """y = epilogue(x·W₀ᵀ … , operands), for `products` matrices whose panels take turns."""

    panels: Panels
    outputs: int
    x_stride: int
    products: int = 1
    norm: RowOp | None = None
    epilogue: Formula = COPY
    operand_strides: tuple[int, ...] = ()
    repeat: int = 1

    @property
    def name(self) -> str:
        before = f"{self.norm.kind}_norm_" if self.norm else ""
        return f"{before}matmul_{self.panels.dtype}{'' if self.epilogue == COPY else '_map'}"

    def emit(self, k: Kernel, tokens: Int, y: Pointer, weights: Pointer, x: Pointer, *others: Pointer) -> None:
        """`others` are the norm's weight and bias, then the epilogue's operands."""
        split = self.norm.inputs - 1 if self.norm else 0
        vectors, operands = others[:split], others[split:]
        panels, height, rows = self.panels, k.target.tile_rows, tokens * self.repeat
        stride, dtype = row_stride(panels.depth), row_type(k.target, panels.dtype)
        block_tiles = max(MIN_BLOCK_TILES, BLOCK_BYTES // (height * stride * SIZES[dtype]))
        staged = k.scratch(dtype, block_tiles * height * stride)
        sums = k.scratch("float32", height * self.products * panels.width)
        tile = Tile(panels, stride, self.products * panels.width)

        # Work is a block of rows times a panel. Threads stage their own rows, and so never wait for each other.
        tiles, count = rows.ceil_div(height), panels.count(self.outputs)
        blocks, current = tiles.ceil_div(block_tiles), Variable(k.index(-1))
        first, end = Variable(k.index(0)), Variable(k.index(0))
        for item in k.share(blocks * count):
            block, column = item // count, item % count
            with k.when(block.differs(current.value)):
                current.value = block
                first.value = block * tiles // blocks * height
                end.value = ((block + 1) * tiles // blocks * height).min(rows)
                for row in k.range(first.value, end.value):
                    self._stage(k, staged + (row - first.value) * stride, x + row * self.x_stride, vectors)
            ahead = (end.value - first.value > height).select(k.index(self.products * panels.bytes), STREAM_AHEAD_BYTES)
            for top in k.range(first.value, end.value, height):
                present = (end.value - top).min(height)
                for product in range(self.products):
                    panel = weights.cast("byte") + (column * self.products + product) * panels.bytes
                    block_rows, out = staged + (top - first.value) * stride, sums + product * panels.width
                    tile.multiply(k, present, panels.steps, block_rows, panel, out, panel + ahead)
                for row in k.range(present):
                    self._finish(k, y, sums + row * tile.out_stride, operands, top + row, column * panels.width)

    def _stage(self, k: Kernel, staged: Pointer, x: Pointer, vectors: tuple[Pointer, ...]) -> None:
        if self.norm:
            normalise(k, self.norm, staged, x, *vectors)
        else:
            for lanes in k.vectors(self.panels.depth):
                staged[lanes] = narrowed(x[lanes], staged.dtype)
        if self.panels.depth % self.panels.per_step:
            staged[self.panels.depth] = 0

    def _finish(self, k: Kernel, y: Pointer, sums: Pointer, operands: tuple[Pointer, ...], row: Int, left: Int) -> None:
        width = self.panels.width
        for lanes in k.vectors((self.outputs - left).min(width) if self.outputs % width else width):
            values = [(sums + product * width)[lanes] for product in range(self.products)]
            values += [
                (x + (row * stride + left))[lanes] for x, stride in zip(operands, self.operand_strides, strict=True)
            ]
            (y + (row * self.outputs + left))[lanes] = compute(k, self.epilogue, values)
