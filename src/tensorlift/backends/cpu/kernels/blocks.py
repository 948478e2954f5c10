"""Cuts a matmul's rows into blocks that each meet one matrix."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorlift.arithmetic import round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.tile import MANY_ROWS, Tile
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.values import I64, Int, Pointer, Variable
from tensorlift.backends.image import MAX_ROWS

# A large team gets smaller items, so that each thread has at least this many.
ITEMS_PER_THREAD = 4
# Enough to pay for a thread's reading all of a small matrix.
_OWN_ROWS = 64


@dataclass(frozen=True)
class Routing:
    """Each of a token's rows names one of `experts` matrices. If they `share_input`, a token has one staged row."""

    experts: int
    ids: Runs
    share_input: bool


class RowBlock(NamedTuple):
    matrix: Int
    first: Int  # its first place in the order of the rows
    rows: Int
    staged: Matrix


def most_block_rows(tile: Tile) -> int:
    """One slice of them stays in the second-level cache while all the panels stream past it."""
    height = tile.unit.height
    return min(round_up(MAX_ROWS, height), max(1, tile.unit.block_bytes // (height * tile.row_bytes)) * height)


class PlainRows:
    """Rows that all share one matrix."""

    def __init__(self, k: Kernel, tile: Tile, staged: Pointer, rows: Int, panels: int, is_small: bool) -> None:
        self._k, self._rows, self._height = k, rows, tile.unit.height
        self._staged = tile.staged(staged, rows)
        self.most_rows = most_block_rows(tile)
        spread = (k.threads * ITEMS_PER_THREAD).ceil_div(panels)
        fewest = max(2 * self._height, round_up(MANY_ROWS, self._height))
        self.count = rows.ceil_div(self.most_rows).max(spread.min(rows // fewest))
        if is_small:  # Each thread then keeps to the rows that it staged, and no row moves between cores' caches.
            self.count = (rows >= k.threads * _OWN_ROWS).select(round_up(self.count, k.threads), self.count)

    def block(self, number: Int) -> RowBlock:
        first, rows = _even_block(self._height, self._rows, self.count, number)
        return RowBlock(self._k.index(0), first, rows, self._staged.starting_at(0, first))

    def row(self, place: Int) -> Int:
        return place


class SortedRows:
    """A pass's rows in the order of their experts, cut into blocks of one expert each.

    Every thread sorts for itself, which takes less time than a barrier would.
    """

    def __init__(self, k: Kernel, tile: Tile, staged: Pointer, tokens: Int, routing: Routing, ids: Pointer) -> None:
        self._k, self._tile, choices = k, tile, len(routing.ids)
        self._rows_per_input = choices if routing.share_input else 1
        self._staged = tile.staged(staged, tokens * (choices // self._rows_per_input))
        self.most_rows = most_block_rows(tile)
        self._gathered, self._current = k.scratch("byte", tile.staged_bytes(self.most_rows)), Variable(k.index(-1))
        self._order, ends = k.scratch("int64", MAX_ROWS * choices), k.scratch("int64", routing.experts)
        self._blocks = Matrix(k.scratch("int64", 3 * (MAX_ROWS * choices // self.most_rows + routing.experts)), 3)

        def expert_of(row: Int) -> Int:
            return routing.ids.at(ids.cast("int32"), row // choices, row % choices)[0].resized(I64)

        for expert in k.range(routing.experts):
            ends[expert] = 0
        for row in k.range(tokens * choices):
            ends[expert_of(row)] += 1
        start, blocks = Variable(k.index(0)), Variable(k.index(0))
        for expert in k.range(routing.experts):
            count = ends[expert]
            for part in k.range(count.ceil_div(self.most_rows)):
                first, rows = _even_block(tile.unit.height, count, count.ceil_div(self.most_rows), part)
                for field, value in enumerate((expert, start.value + first, rows)):
                    self._blocks.row(blocks.value)[field] = value
                blocks.value += 1
            ends[expert] = start.value
            start.value += count
        for row in k.range(tokens * choices):
            self._order[ends[expert_of(row)]] = row
            ends[expert_of(row)] += 1
        self.count = blocks.value

    def block(self, number: Int) -> RowBlock:
        """Gathers its staged rows, unless it was this thread's last block too."""
        k, tile = self._k, self._tile
        expert, first, rows = (self._blocks.row(number)[field] for field in range(3))
        gathered = tile.staged(self._gathered, rows)
        with k.when(number.differs(self._current.value)):
            self._current.value = number
            for part in k.range(tile.slices):
                for place in k.range(rows):
                    source, coming = (self._source(part, first + (place + n).min(rows - 1)) for n in (0, 2))
                    for lanes in k.vectors(tile.row_bytes // 4):
                        (coming + lanes.start).prefetch()
                        gathered.at(part, place).cast("int32")[lanes] = source[lanes]
        return RowBlock(expert, first, rows, gathered)

    def _source(self, part: Int, place: Int) -> Pointer:
        return self._staged.at(part, self.row(place) // self._rows_per_input).cast("int32")

    def row(self, place: Int) -> Int:
        return self._order[place]


def _even_block(height: int, rows: Int, blocks: Int, number: Int) -> tuple[Int, Int]:
    """The first row and the size of one of several blocks that share the rows' tiles evenly."""
    tiles = rows.ceil_div(height)
    first = number * tiles // blocks * height
    return first, ((number + 1) * tiles // blocks * height).min(rows) - first
