"""Cuts a matmul's rows into blocks that each meet one matrix."""

from dataclasses import dataclass

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.products import BlockProduct
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.values import Int, Pointer, Variable

# Staging a block costs about as much as a panel or two. A large team gets smaller blocks, so that each thread has
# this many panels for the rows that it stages.
PANELS_PER_STAGING = 8


@dataclass(frozen=True)
class Routing:
    """Each of a token's rows names one of `experts` matrices."""

    experts: int
    ids: Runs


class SortedRows:
    """A pass's rows in the order of their experts, cut into blocks of one expert each.

    Every thread sorts for itself, which takes less time than a barrier would.
    """

    def __init__(
        self, k: Kernel, routing: Routing, ids: Pointer, rows: Int, most_rows: int, product: BlockProduct
    ) -> None:
        self._order, ends = k.scratch("int64", most_rows), k.scratch("int64", routing.experts)
        self._blocks = k.scratch("int64", 3 * (most_rows // product.rows + routing.experts))
        per_token = len(routing.ids)

        def expert_of(row: Int) -> Int:
            return routing.ids.at(ids, row // per_token, row % per_token)[0].to_int()

        for expert in k.range(routing.experts):
            ends[expert] = 0
        for row in k.range(rows):
            ends[expert_of(row)] += 1
        start, blocks = Variable(k.index(0)), Variable(k.index(0))
        for expert in k.range(routing.experts):
            count = ends[expert]
            for part in k.range(count.ceil_div(product.rows)):
                first, present = even_block(product.height, count, count.ceil_div(product.rows), part)
                for field, value in enumerate((expert, start.value + first, present)):
                    self._blocks[3 * blocks.value + field] = value
                blocks.value += 1
            ends[expert] = start.value
            start.value += count
        for row in k.range(rows):
            self._order[ends[expert_of(row)]] = row
            ends[expert_of(row)] += 1
        self.count = blocks.value

    def block(self, number: Int) -> tuple[Int, Int, Int]:
        """Its matrix, its first place in the order, and its number of rows."""
        return self._blocks[3 * number], self._blocks[3 * number + 1], self._blocks[3 * number + 2]

    def row(self, place: Int) -> Int:
        return self._order[place]


class PlainRows:
    """The same for rows that all share one matrix."""

    def __init__(self, k: Kernel, rows: Int, product: BlockProduct, panels: int) -> None:
        self._k, self._rows, self._height = k, rows, product.height
        spread = (k.threads * PANELS_PER_STAGING).ceil_div(panels).min(k.threads)
        self.count = rows.ceil_div(product.rows).max(spread.min(rows // (2 * product.height)))

    def block(self, number: Int) -> tuple[Int, Int, Int]:
        return self._k.index(0), *even_block(self._height, self._rows, self.count, number)

    def row(self, place: Int) -> Int:
        return place


def even_block(height: int, rows: Int, blocks: Int, number: Int) -> tuple[Int, Int]:
    """The first row and the size of one of several blocks that share the rows' tiles evenly."""
    tiles = rows.ceil_div(height)
    first = number * tiles // blocks * height
    return first, ((number + 1) * tiles // blocks * height).min(rows) - first
