"""Matmul over packed weights, with a norm before it and any formula after it."""

from dataclasses import dataclass, replace

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import compute, narrowed
from tensorlift.backends.cpu.kernels.rows import normalise
from tensorlift.backends.cpu.kernels.tile import Prefetch, Tile, row_stride, row_type, widen_panel
from tensorlift.backends.cpu.values import SIZES, Int, Pointer, Variable
from tensorlift.plan.formula import COPY, Formula
from tensorlift.plan.steps import RowOp
from tensorlift.weights.packing import Panels

# A block of rows stays in the second-level cache while all the panels stream past it.
BLOCK_BYTES = 256 << 10
# With fewer rows to a block, reading the weights once per block would take longer than multiplying by them.
MIN_BLOCK_TILES = 16
MAX_BLOCK_TILES = 48
# From this many tiles on, widening a 16-bit panel once costs less than widening it in each tile.
WIDEN_TILES = 4


class BlockProduct:
    """Multiplies a block of staged rows by panels. The sums of `products` panels lie side by side in each row."""

    def __init__(self, k: Kernel, panels: Panels, products: int) -> None:
        self._k, self._panels, self._products = k, panels, products
        dtype, stride, height = row_type(k.target, panels.dtype), row_stride(panels.depth), k.target.tile_rows
        self.tiles = max(MIN_BLOCK_TILES, min(MAX_BLOCK_TILES, BLOCK_BYTES // (height * stride * SIZES[dtype])))
        self._staged = k.scratch(dtype, self.tiles * height * stride)
        self._sums = k.scratch("float32", self.tiles * height * products * panels.width)
        self._tile = Tile(panels, stride, products * panels.width)
        self._wide = None if dtype == panels.dtype else k.scratch("float32", panels.elements)

    def staged(self, row: Int) -> Pointer:
        return self._staged + row * self._tile.row_stride

    def sums(self, row: Int, product: int) -> Pointer:
        return self._sums + (row * self._tile.out_stride + product * self._panels.width)

    def multiply(self, rows: Int, weights: Pointer) -> None:
        k, panels = self._k, self._panels
        tiles = rows.ceil_div(k.target.tile_rows)
        for product in range(self._products):
            panel = weights.cast("byte") + product * panels.bytes
            with k.when(tiles.equals(1)):
                sums = self.sums(k.index(0), product)
                self._tile.multiply(k, rows, panels.steps, self._staged, panel, sums, self._tile.streaming(panel))
            with k.when((tiles > 1) & (tiles < (WIDEN_TILES if self._wide else self.tiles + 1))):
                self._each_tile(self._tile, rows, panel, product, panel + panels.bytes)
            if self._wide:
                with k.when(tiles >= WIDEN_TILES):
                    widen_panel(k, panels, panel, self._wide)
                    wide = Panels("float32", panels.width, panels.steps * panels.per_step)
                    self._each_tile(replace(self._tile, panels=wide), rows, self._wide, product, panel + panels.bytes)

    def _each_tile(self, tile: Tile, rows: Int, panel: Pointer, product: int, upcoming: Pointer) -> None:
        """The tiles share the fetching of the next panel evenly, so that none of them waits for memory."""
        k, height, steps = self._k, self._k.target.tile_rows, tile.panels.steps
        tiles = rows.ceil_div(height)
        pace = k.index(self._panels.bytes // steps).ceil_div(tiles)
        for number in k.range(tiles):
            top, prefetch = number * height, Prefetch(upcoming + number * pace * steps, pace)
            tile.multiply(
                k, (rows - top).min(height), steps, self.staged(top), panel, self.sums(top, product), prefetch
            )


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
        product = BlockProduct(k, panels, self.products)

        # Work is a block of rows times a panel. Threads stage their own rows, and so never wait for each other.
        tiles, count = rows.ceil_div(height), panels.count(self.outputs)
        blocks, current = tiles.ceil_div(product.tiles), Variable(k.index(-1))
        for item in k.balance(blocks * count):
            block, column = item // count, item % count
            first = block * tiles // blocks * height
            present = ((block + 1) * tiles // blocks * height).min(rows) - first
            with k.when(block.differs(current.value)):
                current.value = block
                for row in k.range(present):
                    self._stage(k, product.staged(row), x + (first + row) * self.x_stride, vectors)
            product.multiply(present, weights.cast("byte") + column * (self.products * panels.bytes))
            for row in k.range(present):
                self._finish(k, y, product.sums(row, 0), operands, first + row, column * panels.width)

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
