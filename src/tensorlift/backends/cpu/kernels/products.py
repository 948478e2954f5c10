"""Multiplies a block of staged rows by panels, a tile at a time."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.integer_tile import IntegerTile, widen_codes
from tensorlift.backends.cpu.kernels.maths import narrowed
from tensorlift.backends.cpu.kernels.tile import NextPanel, Tile, row_stride, row_type, widen_panel
from tensorlift.backends.cpu.values import CACHE_LINE, SIZES, Index, Int, Pointer
from tensorlift.weights.packing import AnyPanels, Panels
from tensorlift.weights.quantised import GROUP, QuantisedPanels

# A block of rows stays in the second-level cache while all the panels stream past it.
BLOCK_BYTES = 256 << 10
# With fewer rows to a block, reading the weights once per block would take longer than multiplying by them.
MIN_BLOCK_TILES = 16
MAX_BLOCK_TILES = 48
# From this many tiles on, widening a panel once costs less than widening it in each tile.
WIDEN_TILES = 4


class BlockProduct(ABC):
    """The sums of `products` panels lie side by side in each row. A tile has `height` rows, and a block `rows`."""

    def __init__(
        self, k: Kernel, panels: AnyPanels, wide: AnyPanels, products: int, height: int, tile_bytes: int, tiles: int
    ) -> None:
        """`wide` is the form of a panel that tiles multiply fastest."""
        tiles = tiles or max(MIN_BLOCK_TILES, min(MAX_BLOCK_TILES, BLOCK_BYTES // tile_bytes))
        self.height, self.rows = height, tiles * height
        self._k, self._stored, self._wide, self._products = k, panels, wide, products
        self._staged = k.scratch("byte", tiles * tile_bytes)
        self._sums = k.scratch("float32", self.rows * products * panels.width)
        self._wide_panel = None if wide == panels else k.scratch("byte", wide.bytes)

    @abstractmethod
    def stage(self, row: Int, write: Callable[[Pointer], None], coming: Pointer | None = None) -> None:
        """`write` fills a row of the depth's length, in the type of the pointer that it is given.

        The next row's source is fetched meanwhile from `coming`.
        """

    def copy(self, row: Int, x: Pointer, coming: Pointer) -> None:
        """Stages a row as it is."""

        def write(staged: Pointer) -> None:
            for lanes in self._k.vectors(self._stored.depth):
                staged[lanes] = narrowed(x[lanes], staged.dtype)

        self.stage(row, write, coming)

    def tiles(
        self, rows: Int, weights: Pointer, count: Int | None = None, depth: Int | None = None
    ) -> Iterator[tuple[Int, Int]]:
        """Multiplies, and yields the first row and the height of each tile whose sums are complete.

        Of the panels and of their depth, only the first so many may be wanted.
        """
        k, stored = self._k, self._stored
        last = k.index(self._products if count is None else count) - 1
        depth, widens = k.index(stored.depth if depth is None else depth), rows >= WIDEN_TILES * self.height
        # The full tiles share the fetching of the next panel evenly.
        share = k.index(stored.bytes).ceil_div((rows // self.height).max(1))
        for product in k.range(last + 1):
            panel = weights.cast("byte") + product * stored.bytes
            if self._wide_panel:
                with k.when(widens):
                    self._widen(panel, self._wide_panel, depth)
            for number in k.range(rows.ceil_div(self.height)):
                top = number * self.height
                height, ahead = (rows - top).min(self.height), panel + (stored.bytes + number * share)
                multiply = partial(self._multiply, number, height, depth, self.sums(top, product), ahead, share)
                if self._wide_panel:
                    with k.when(widens):
                        multiply(self._wide, self._wide_panel)
                    with k.when(~widens):
                        multiply(stored, panel)
                else:
                    multiply(stored, panel)
                with k.when(product.equals(last)):
                    yield top, height

    def sums(self, row: Int, product: Index = 0) -> Pointer:
        return self._sums + (row * self._products + product) * self._stored.width

    @abstractmethod
    def _widen(self, panel: Pointer, wide: Pointer, depth: Int) -> None: ...

    @abstractmethod
    def _multiply(
        self, tile: Int, height: Int, depth: Int, out: Pointer, ahead: Pointer, share: Int, form: Any, panel: Pointer
    ) -> None:
        """One tile times a panel of this form, fetching `share` bytes from `ahead` on the way."""


class FloatProduct(BlockProduct):
    def __init__(self, k: Kernel, panels: Panels, products: int, tiles: int = 0) -> None:
        dtype, stride, height = row_type(k.target, panels.dtype), row_stride(panels.depth), k.target.tile_rows
        wide = panels if dtype == panels.dtype else Panels("float32", panels.width, panels.steps * panels.per_step)
        super().__init__(k, panels, wide, products, height, height * stride * SIZES[dtype], tiles)
        self._staged = self._staged.cast(dtype)
        self._tile = Tile(panels, stride, products * panels.width)

    def stage(self, row: Int, write: Callable[[Pointer], None], coming: Pointer | None = None) -> None:
        staged, panels = self._staged + row * self._tile.row_stride, self._tile.panels
        for start in self._k.range(0, panels.depth, CACHE_LINE // 4) if coming else ():
            (coming + start).prefetch()
        write(staged)
        if panels.depth % panels.per_step:
            staged[panels.depth] = 0

    def _widen(self, panel: Pointer, wide: Pointer, depth: Int) -> None:
        panels = self._tile.panels
        widen_panel(self._k, panels, depth.ceil_div(panels.per_step), panel, wide.cast("float32"))

    def _multiply(
        self, tile: Int, height: Int, depth: Int, out: Pointer, ahead: Pointer, share: Int, form: Panels, panel: Pointer
    ) -> None:
        per_step, rows = self._tile.panels.per_step, self._staged + tile * (self.height * self._tile.row_stride)
        steps, next_panel = (
            depth.ceil_div(per_step) * (per_step // form.per_step),
            NextPanel(ahead, share.ceil_div(form.steps)),
        )
        replace(self._tile, panels=form).multiply(self._k, height, steps, rows, panel, out, next_panel)


class IntegerProduct(BlockProduct):
    def __init__(self, k: Kernel, panels: QuantisedPanels, products: int, factors: Pointer) -> None:
        self._factors = factors
        for start in k.range(0, panels.depth, CACHE_LINE // 4):
            (factors + start).prefetch()
        self._tile = IntegerTile(panels, k.target.integer_tile_rows, products * panels.width)
        # Without a byte dot product, narrow codes are the faster ones: their sums fit in 16 bits.
        wide = panels._replace(bits=8) if k.target.has_byte_dot else panels
        super().__init__(k, panels, wide, products, self._tile.most_rows, self._tile.rows_bytes, tiles=0)
        self._floats = k.scratch("float32", self._tile.room_floats)

    def stage(self, row: Int, write: Callable[[Pointer], None], coming: Pointer | None = None) -> None:
        k, depth = self._k, self._tile.panels.depth
        write(self._floats)
        for lanes in k.vectors(-depth % GROUP):
            (self._floats + depth)[lanes] = 0.0
        self._quantise(row, self._floats, coming or self._floats)

    def copy(self, row: Int, x: Pointer, coming: Pointer) -> None:
        (super().copy if self._stored.depth % GROUP else self._quantise)(row, x, coming)

    def _quantise(self, row: Int, x: Pointer, coming: Pointer) -> None:
        rows = self._staged + row // self.height * self._tile.rows_bytes
        self._tile.stage(self._k, rows, row % self.height, x, self._factors, coming, self._floats)

    def _widen(self, panel: Pointer, wide: Pointer, depth: Int) -> None:
        widen_codes(self._k, self._tile.panels, panel, wide)

    def _multiply(
        self,
        tile: Int,
        height: Int,
        depth: Int,
        out: Pointer,
        ahead: Pointer,
        share: Int,
        form: QuantisedPanels,
        panel: Pointer,
    ) -> None:
        rows, next_panel = (
            self._staged + tile * self._tile.rows_bytes,
            NextPanel(ahead, share.ceil_div(form.groups * form.bundles)),
        )
        replace(self._tile, panels=form).multiply(self._k, height, rows, panel, out, next_panel)


def block_product(k: Kernel, panels: AnyPanels, products: int, header: Pointer) -> BlockProduct:
    if isinstance(panels, Panels):
        return FloatProduct(k, panels, products)
    return IntegerProduct(k, panels, products, header.cast("float32"))
