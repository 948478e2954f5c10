"""Multiplies a block of staged rows by panels, a tile at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.integer_tile import IntegerTile
from tensorlift.backends.cpu.kernels.tile import STREAM_AHEAD_BYTES, Prefetch, Tile, row_stride, row_type, widen_panel
from tensorlift.backends.cpu.values import SIZES, Index, Int, Pointer
from tensorlift.weights.packing import Panels
from tensorlift.weights.quantised import GROUP, QuantisedPanels

# A block of rows stays in the second-level cache while all the panels stream past it.
BLOCK_BYTES = 256 << 10
# With fewer rows to a block, reading the weights once per block would take longer than multiplying by them.
MIN_BLOCK_TILES = 16
MAX_BLOCK_TILES = 48
# From this many tiles on, widening a 16-bit panel once costs less than widening it in each tile.
WIDEN_TILES = 4


class BlockProduct(ABC):
    """The sums of `products` panels lie side by side in each row. A tile has `height` rows, and a block `rows`."""

    def __init__(
        self, k: Kernel, panels: Panels | QuantisedPanels, products: int, height: int, tile_bytes: int, tiles: int = 0
    ) -> None:
        tiles = tiles or max(MIN_BLOCK_TILES, min(MAX_BLOCK_TILES, BLOCK_BYTES // tile_bytes))
        self.height, self.rows = height, tiles * height
        self._k, self._width, self._panel_bytes, self._products = k, panels.width, panels.bytes, products
        self._staged = k.scratch("byte", tiles * tile_bytes)
        self._sums = k.scratch("float32", self.rows * products * panels.width)

    @abstractmethod
    def stage(self, row: Int, write: Callable[[Pointer], None]) -> None:
        """`write` fills a row of the depth's length, in the type of the pointer that it is given."""

    @abstractmethod
    def multiply(self, rows: Int, weights: Pointer) -> None: ...

    def sums(self, row: Int, product: Index = 0) -> Pointer:
        return self._sums + (row * self._products + product) * self._width

    def _panels(self, weights: Pointer, count: Int | None = None) -> Iterator[tuple[Int, Pointer]]:
        for product in self._k.range(self._products if count is None else count):
            yield product, weights.cast("byte") + product * self._panel_bytes

    def _tiles(self, rows: Int, panel: Pointer, steps: int) -> Iterator[tuple[Int, Int, Prefetch]]:
        """Each tile's first row and height. Several tiles share the fetching of the next panel evenly."""
        k, tiles = self._k, rows.ceil_div(self.height)
        pace = k.index(self._panel_bytes // steps).ceil_div(tiles)
        ahead = panel + tiles.equals(1).select(k.index(STREAM_AHEAD_BYTES), self._panel_bytes)
        for number in k.range(tiles):
            top = number * self.height
            yield top, (rows - top).min(self.height), Prefetch(ahead + number * pace * steps, pace)


class FloatProduct(BlockProduct):
    def __init__(self, k: Kernel, panels: Panels, products: int, tiles: int = 0) -> None:
        dtype, stride, height = row_type(k.target, panels.dtype), row_stride(panels.depth), k.target.tile_rows
        super().__init__(k, panels, products, height, height * stride * SIZES[dtype], tiles)
        self._staged = self._staged.cast(dtype)
        self._tile = Tile(panels, stride, products * panels.width)
        self._wide = None if dtype == panels.dtype else k.scratch("float32", panels.elements)

    def stage(self, row: Int, write: Callable[[Pointer], None]) -> None:
        staged, panels = self._staged + row * self._tile.row_stride, self._tile.panels
        write(staged)
        if panels.depth % panels.per_step:
            staged[panels.depth] = 0

    def multiply(self, rows: Int, weights: Pointer, count: Int | None = None, depth: Int | None = None) -> None:
        """Of the panels and of their depth, only the first so many may be wanted."""
        k, panels = self._k, self._tile.panels
        steps = k.index(panels.depth if depth is None else depth).ceil_div(panels.per_step)
        widens = rows.ceil_div(self.height) >= (WIDEN_TILES if self._wide else self.rows + 1)
        for product, panel in self._panels(weights, count):
            with k.when(~widens):
                self._each_tile(self._tile, rows, steps, panel, panel, product)
            if self._wide:
                with k.when(widens):
                    widen_panel(k, panels, steps, panel, self._wide)
                    tile = replace(self._tile, panels=Panels("float32", panels.width, panels.steps * panels.per_step))
                    self._each_tile(tile, rows, steps * panels.per_step, panel, self._wide, product)

    def _each_tile(self, tile: Tile, rows: Int, steps: Int, stored: Pointer, panel: Pointer, product: Int) -> None:
        for top, height, prefetch in self._tiles(rows, stored, tile.panels.steps):
            staged = self._staged + top * tile.row_stride
            tile.multiply(self._k, height, steps, staged, panel, self.sums(top, product), prefetch)


class IntegerProduct(BlockProduct):
    def __init__(self, k: Kernel, panels: QuantisedPanels, products: int) -> None:
        self._tile = IntegerTile(panels, k.target.integer_tile_rows, products * panels.width)
        super().__init__(k, panels, products, self._tile.most_rows, self._tile.rows_bytes)
        self._floats = k.scratch("float32", panels.groups * GROUP)

    def stage(self, row: Int, write: Callable[[Pointer], None]) -> None:
        k, depth = self._k, self._tile.panels.depth
        write(self._floats)
        for lanes in k.vectors(-depth % GROUP):
            (self._floats + depth)[lanes] = 0.0
        self._tile.stage(k, self._rows_of(row), row % self.height, self._floats)

    def multiply(self, rows: Int, weights: Pointer) -> None:
        for product, panel in self._panels(weights):
            for top, height, prefetch in self._tiles(rows, panel, self._tile.panels.groups):
                self._tile.multiply(self._k, height, self._rows_of(top), panel, self.sums(top, product), prefetch)

    def _rows_of(self, row: Int) -> Pointer:
        return self._staged + row // self.height * self._tile.rows_bytes


def block_product(k: Kernel, panels: Panels | QuantisedPanels, products: int) -> BlockProduct:
    return FloatProduct(k, panels, products) if isinstance(panels, Panels) else IntegerProduct(k, panels, products)
