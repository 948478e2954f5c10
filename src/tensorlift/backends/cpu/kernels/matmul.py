"""Matmul over packed weights, with a norm before it and any formula after it."""

from dataclasses import dataclass, replace

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.image import MAX_ROWS
from tensorlift.backends.cpu.kernels.blocks import PlainRows, Routing, SortedRows
from tensorlift.backends.cpu.kernels.maths import compute, narrowed
from tensorlift.backends.cpu.kernels.rows import Runs, normalise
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
        self.rows = self.tiles * height
        self._staged = k.scratch(dtype, self.rows * stride)
        self._sums = k.scratch("float32", self.rows * products * panels.width)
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
    """y = epilogue(x·W₀ᵀ … , operands), for `products` matrices whose panels take turns.

    A token has a row for each of `source`'s runs. With `routing`, each row has its expert's matrices, and only the
    experts that have rows are read.
    """

    panels: Panels
    outputs: int
    source: Runs
    products: int = 1
    norm: RowOp | None = None
    epilogue: Formula = COPY
    operand_strides: tuple[int, ...] = ()
    routing: Routing | None = None

    @property
    def name(self) -> str:
        before = f"{self.norm.kind}_norm_" if self.norm else "expert_" if self.routing else ""
        return f"{before}matmul_{self.panels.dtype}{'' if self.epilogue == COPY else '_map'}"

    def emit(self, k: Kernel, tokens: Int, y: Pointer, weights: Pointer, x: Pointer, *others: Pointer) -> None:
        """`others` are the norm's weight and bias or the experts' ids, then the epilogue's operands."""
        split = len(others) - len(self.operand_strides)
        vectors, operands = others[:split], others[split:]
        panels, repeat = self.panels, len(self.source)
        product = BlockProduct(k, panels, self.products)
        blocks: PlainRows | SortedRows
        if self.routing:
            blocks = SortedRows(k, self.routing, others[0], tokens * repeat, MAX_ROWS * repeat, product.rows)
        else:
            blocks = PlainRows(k, tokens * repeat, product.rows)

        # Work is a block of rows times a panel. Threads stage their own rows, and so never wait for each other.
        count, current = panels.count(self.outputs), Variable(k.index(-1))
        for item in k.balance(blocks.count * count):
            block, column = item // count, item % count
            matrix, first, present = blocks.block(block)
            with k.when(block.differs(current.value)):
                current.value = block
                for place in k.range(present):
                    row = blocks.row(first + place)
                    self._stage(k, product.staged(place), self.source.at(x, row // repeat, row % repeat), vectors)
            product.multiply(present, weights.cast("byte") + (matrix * count + column) * (self.products * panels.bytes))
            for place in k.range(present):
                self._finish(k, y, product.sums(place, 0), operands, blocks.row(first + place), column * panels.width)

    def _stage(self, k: Kernel, staged: Pointer, x: Pointer, vectors: tuple[Pointer, ...]) -> None:
        if self.norm:
            normalise(k, self.norm, staged, x, *vectors)
        else:
            for lanes in k.vectors(self.panels.depth):
                staged[lanes] = narrowed(x[lanes], staged.dtype)
        if self.panels.depth % self.panels.per_step:
            staged[self.panels.depth] = 0

    def _finish(self, k: Kernel, y: Pointer, sums: Pointer, operands: tuple[Pointer, ...], row: Int, left: Int) -> None:
        width, repeat = self.panels.width, len(self.source)
        token, column = row // repeat, row % repeat * self.outputs + left
        beside = [x + (token * stride + column) for x, stride in zip(operands, self.operand_strides, strict=True)]
        for lanes in k.vectors((self.outputs - left).min(width) if self.outputs % width else width):
            values = [(sums + product * width)[lanes] for product in range(self.products)] + [x[lanes] for x in beside]
            (y + (row * self.outputs + left))[lanes] = compute(k, self.epilogue, values)
