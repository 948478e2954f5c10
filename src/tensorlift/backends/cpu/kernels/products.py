"""Multiplies a block of staged rows by a few neighbouring panels, a tile at a time."""

from collections.abc import Iterator

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.block_tile import BlockTile
from tensorlift.backends.cpu.kernels.coded_groups import IntegerLevels
from tensorlift.backends.cpu.kernels.integer_tile import IntegerTile
from tensorlift.backends.cpu.kernels.tile import MANY_ROWS, FloatTile, Tile, TileCall
from tensorlift.backends.cpu.kernels.widening_tile import WideningTile
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import CACHE_LINE, Index, Int, Pointer, Variable
from tensorlift.weights.coded_panels import CodedPanels
from tensorlift.weights.packing import AnyPanels, Panels


def tile_for(target: Target, panels: AnyPanels) -> FloatTile | IntegerTile | BlockTile | WideningTile:
    if isinstance(panels, CodedPanels):
        levels = IntegerLevels.of(panels.format)
        return BlockTile(target, panels, levels) if levels else WideningTile(target, panels)
    return FloatTile(target, panels) if isinstance(panels, Panels) else IntegerTile(target, panels)


class BlockProduct:
    """For up to `rows` rows, a multiple of the tile's height, and `panels` panels of each of `matrices` matrices.

    In memory, the matrices' panels take turns.
    """

    def __init__(self, k: Kernel, tile: Tile, rows: int, panels: int, matrices: int = 1) -> None:
        self._k, self.tile, self._matrices = k, tile, matrices
        self._columns = panels * tile.panels.width
        self._sums = Matrix.scratch(k, rows, matrices * self._columns)
        self._unpacked = k.scratch("byte", tile.unpacked_bytes) if tile.unpacked_bytes else None

    def sums(self, row: Index, matrix: Index = 0) -> Pointer:
        return self._sums.at(row, matrix * self._columns)

    def tiles(
        self, staged: Matrix, rows: Int, weights: Pointer, panels: Index, steps: Index | None = None
    ) -> Iterator[tuple[Int, Int]]:
        """Yields the first row and the height of each tile once its sums are complete.

        Of the depth, only the first so many steps may be wanted.
        """
        k, tile, height = self._k, self.tile, self.tile.unit.height
        steps = k.index(tile.steps if steps is None else steps)
        count, slices = k.index(panels) * self._matrices, steps.ceil_div(tile.slice_steps)
        pieces, tiles = count * slices, rows.ceil_div(height)
        unpacks = (rows >= tile.fewest_unpacking) & (k.index(tile.unpacked_bytes) > 0)
        # The next piece's fetching is shared evenly: by the unpacking and all its tiles, or else by the full tiles.
        sharers = unpacks.select(tiles + 1, (rows.ceil_div(tile.unit.rows) * tile.unit.rows // height).max(1))
        share, pace = k.index(tile.piece_bytes) // sharers, k.index(CACHE_LINE).ceil_div(sharers)

        def locate(piece: Int) -> tuple[Int, Int, Pointer]:
            """Many rows meet all the panels slice by slice, to stay in the cache. A few read the weights in order."""
            panel, number = piece, k.index(0)
            if tile.slices > 1:
                by_slices = (rows >= MANY_ROWS) & (piece < pieces)
                panel = by_slices.select(piece % count, piece // slices)
                number = by_slices.select(piece // count, piece % slices)
            return panel, number, weights.cast("byte") + (panel * tile.panels.bytes + number * tile.piece_bytes)

        paired = self._multiply_pairs(staged, rows, weights, count, steps) * slices
        # The last piece yields, even if it is done.
        for piece in k.range(paired.min(pieces - 1), pieces):
            (panel, number, stored), (*_, following) = locate(piece), locate(piece + 1)
            own_steps = (steps - number * tile.slice_steps).min(tile.slice_steps)
            if self._unpacked:
                with k.when(unpacks):
                    tile.unpack(k, self._unpacked, stored, own_steps, following, pace)
            done = Variable(k.index(0))
            for _ in k.loop_while(lambda: done.value < rows):  # noqa: B023
                top, down = done.value, done.value // height
                done.value += (rows - top >= height).select(height, (rows - top).min(tile.unit.tallest_partial))
                call = TileCall(
                    height=done.value - top,
                    steps=own_steps,
                    rows=staged.at(number, top),
                    piece=stored,
                    out=self._panel_sums(top, panel),
                    out_stride=k.index(self._sums.stride),
                    resumes=number,
                    fetch_start=following + unpacks.select(down + 1, down) * share,
                    fetch_pace=pace,
                )
                if self._unpacked:
                    with k.when(unpacks):
                        tile.multiply(k, call._replace(piece=self._unpacked), is_unpacked=True)
                with k.when(~unpacks & (piece >= paired)):
                    tile.multiply(k, call, is_unpacked=False)
                if isinstance(tile.panels, CodedPanels) and tile.panels.format.has_row_scales:
                    with k.when(number.equals(slices - 1)):
                        _scale_outputs(k, tile.panels, call, weights.cast("byte") + panel * tile.panels.bytes)
                with k.when(piece.equals(pieces - 1)):
                    yield top, call.height

    def _panel_sums(self, row: Index, panel: Int) -> Pointer:
        return self.sums(row, panel % self._matrices) + panel // self._matrices * self.tile.panels.width

    def _multiply_pairs(self, staged: Matrix, rows: Int, weights: Pointer, count: Int, steps: Int) -> Int:
        """A single row meets panels two at a time, if they are widened to float32. Returns how many it has met."""
        k, tile = self._k, self.tile
        if not tile.takes_pairs:
            return k.index(0)
        paired = rows.equals(1).select(count // 2 * 2, 0)
        for panel in k.range(0, paired, 2):
            first, second = self._panel_sums(0, panel), self._panel_sums(0, panel + 1)
            tile.multiply_pair(k, staged, weights.cast("byte") + panel * tile.panels.bytes, steps, first, second)
        return paired


def _scale_outputs(k: Kernel, panels: CodedPanels, call: TileCall, panel: Pointer) -> None:
    row_scales = (panel + panels.row_scales_offset).cast("float32")
    for row in k.range(call.height):
        for lanes in k.whole_vectors(panels.width):
            call.sums.row(row)[lanes] *= row_scales[lanes]
