"""Matmul of staged rows and packed weights, with any formula after it."""

import math
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.blocks import PlainRows, Routing, SortedRows
from tensorlift.backends.cpu.kernels.formulas import Epilogue, RowEmitter
from tensorlift.backends.cpu.kernels.products import BlockProduct, tile_for
from tensorlift.backends.cpu.kernels.tile import MANY_ROWS
from tensorlift.backends.cpu.values import CACHE_LINE, I64, Bool, Int, Lanes, Pointer, Variable
from tensorlift.backends.image import MAX_ROWS, SHORTLIST_CHUNK
from tensorlift.plan.formula import X
from tensorlift.weights.packing import AnyPanels

# The most outputs that a block's rows meet at a time, over all the matrices...
_COLUMNS = 256
# ...or of each, if the rows are many and in one slice. Meeting them again then costs less than caching wider sums.
_COLUMNS_OF_SHALLOW_ROWS = 64
# Blocks and strips both vary in size, and this many even them out.
_STRIPS_PER_THREAD = 8
# The last-level cache holds this much, so memory is read once however many threads read it.
_SMALL_MATRIX_BYTES = 10 << 20


@dataclass(frozen=True)
class MatmulKernel:
    """y = epilogue(x·W₀ᵀ … , operands), for matrices whose panels take turns. `products` are their results' names.

    A token has `repeat` rows. With `routing`, each row has its expert's matrices, and only the experts that have rows
    are read.
    """

    panels: AnyPanels
    outputs: int
    repeat: int = 1
    products: tuple[str, ...] = ("x",)
    epilogue: Epilogue = field(default_factory=Epilogue)
    routing: Routing | None = None

    @property
    def name(self) -> str:
        return "expert_" * bool(self.routing) + f"matmul_{self.panels.dtype}" + "_map" * (self.epilogue.formula != X)

    def emit(
        self,
        k: Kernel,
        tokens: Int,
        y: Pointer,
        weights: Pointer,
        staged: Pointer,
        operands: Mapping[str, Pointer],
        expert_ids: Pointer | None = None,
        shortlist: Pointer | None = None,
    ) -> None:
        """An item of work is a block of rows times a strip: a few neighbouring panels of each matrix.

        A `shortlist` has a byte for each chunk of the outputs, and a strip with only zeros there is left out.
        """
        tile, width, panels = tile_for(k.target, self.panels), self.panels.width, self.panels.count(self.outputs)
        blocks: PlainRows | SortedRows
        if self.routing and expert_ids:
            blocks = SortedRows(k, tile, staged, tokens, self.routing, expert_ids)
        else:
            is_small = panels * len(self.products) * self.panels.bytes <= _SMALL_MATRIX_BYTES
            blocks = PlainRows(k, tile, staged, tokens * self.repeat, panels, is_small)
        widest = self._strip_panels(_COLUMNS // len(self.products))
        product = BlockProduct(k, tile, blocks.most_rows, widest, len(self.products))
        fair = blocks.count * panels // (_STRIPS_PER_THREAD * k.threads)
        if tile.slices == 1 and not self.routing:
            narrow = fair.min(self._strip_panels(_COLUMNS_OF_SHALLOW_ROWS))
            fair = (tokens * self.repeat < MANY_ROWS).select(fair, narrow)
        strips = k.index(panels).ceil_div(fair.max(1).min(widest))

        def items() -> Iterator[tuple[Int, Int, Int]]:
            """Each one's block, and its range of panels."""
            for item in k.balance(blocks.count * strips):
                first, end = ((item % strips + n) * panels // strips for n in (0, 1))
                with k.when(self._is_listed(k, shortlist, first, end)) if shortlist else nullcontext():
                    yield item // strips, first, end

        is_uncached = self._is_uncached(k, y, tokens)
        for number, first, end in items():
            block = blocks.block(number)
            left, columns = first * width, (end * width).min(self.outputs) - first * width
            skipped = (block.matrix * panels + first) * (len(self.products) * self.panels.bytes)
            strip_weights = weights.cast("byte") + self.panels.header_bytes + skipped
            for top, height in product.tiles(block.staged, block.rows, strip_weights, end - first):
                for place in k.range(top, top + height):
                    target, beside = self._places(y, operands, blocks.row(block.first + place), left)
                    sums = {name: product.sums(place, matrix) for matrix, name in enumerate(self.products)}
                    self._write(k, target, columns, sums | beside, is_uncached)
                    # A strip's piece of each row is too short for the CPU to see the next one coming.
                    with k.when(place + tile.unit.height < block.rows):
                        coming = blocks.row(block.first + place + tile.unit.height)
                        target, beside = self._places(y, operands, coming, left)
                        for pointer in beside.values():
                            _prefetch(k, pointer, columns)
                        _prefetch(k, target, is_uncached.select(0, columns))
        with k.when(is_uncached):
            k.fence()

    def _is_uncached(self, k: Kernel, y: Pointer, tokens: Int) -> Bool:
        """A cached store reads its line first. That is wasted on an output too large to stay until it is used."""
        least, token_bytes = k.target.uncached_output_bytes, 4 * self.repeat * self.outputs
        fills_lines = math.gcd(self.outputs, self.panels.width) * 4 % CACHE_LINE == 0
        if least is None or not fills_lines or MAX_ROWS * token_bytes < least:
            return k.index(0) > 0
        return (tokens * token_bytes >= k.threads * least) & (y.address() % CACHE_LINE).equals(0)

    def _write(self, k: Kernel, target: Pointer, columns: Int, inputs: dict[str, Pointer], is_uncached: Bool) -> None:
        """In two loops, because LLVM would merge two stores in one into a cached store."""
        with k.when(is_uncached):
            for column in k.range(0, columns, k.lanes):
                (target + column).store_past_caches(RowEmitter(k, self.epilogue.formula, inputs)(Lanes(column)))
        with k.when(~is_uncached):
            for lanes in k.vectors(columns):
                target[lanes] = RowEmitter(k, self.epilogue.formula, inputs)(lanes)

    def _is_listed(self, k: Kernel, shortlist: Pointer, first: Int, end: Int) -> Bool:
        width, listed = self.panels.width, Variable(k.index(0))
        left, right = first * width, (end * width).min(self.outputs)
        for chunk in k.range(left // SHORTLIST_CHUNK, right.ceil_div(SHORTLIST_CHUNK)):
            listed.value += shortlist.cast("byte")[chunk].resized(I64)
        return listed.value > 0

    def _strip_panels(self, columns: int) -> int:
        return max(1, min(columns // self.panels.width, self.panels.count(self.outputs)))

    def _places(
        self, y: Pointer, operands: Mapping[str, Pointer], row: Int, left: Int
    ) -> tuple[Pointer, dict[str, Pointer]]:
        """Where this row's outputs from `left` on go, and where their operands lie."""
        token, column = row // self.repeat, row % self.repeat * self.outputs + left
        return y + (row * self.outputs + left), self.epilogue.operands_at(operands, token, column)


def _prefetch(k: Kernel, row: Pointer, columns: Int) -> None:
    for column in k.range(0, columns, CACHE_LINE // 4):
        (row + column).prefetch()
