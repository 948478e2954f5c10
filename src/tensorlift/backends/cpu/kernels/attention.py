"""Flash attention over a paged cache. Both products run on the matrix unit, a block of queries times a page."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.biases import Biases, DistanceTable
from tensorlift.backends.cpu.kernels.blocks import ITEMS_PER_THREAD
from tensorlift.backends.cpu.kernels.int8_cache import rotate, rotation_gain
from tensorlift.backends.cpu.kernels.maths import exp2, tanh, widened
from tensorlift.backends.cpu.kernels.page_softmax import BITS_PER_NAT, NO_MAX, Softmaxes, Splits, Splitting, first_key
from tensorlift.backends.cpu.kernels.pages import Int8Layout, PageLayout
from tensorlift.backends.cpu.kernels.products import BlockProduct
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.spans import Span, span_items
from tensorlift.backends.cpu.values import I32, Bool, Float, Int, Lanes, Pointer, Variable
from tensorlift.backends.image import PAGE_TOKENS

# So many queries share each page, which is then read and unpacked once for all of them. Whole tiles on every target.
BLOCK_ROWS = 96


def from_both_ends(turn: Int, blocks: Int) -> Int:
    """The block to take at this turn. Under a causal mask their work rises or falls, and this order evens it out."""
    return (turn % 2).equals(0).select(turn // 2, blocks - 1 - turn // 2)


@dataclass(frozen=True)
class AttentionKernel:
    layout: PageLayout
    queries: Runs
    scale: float
    softcap: float | None
    splitting: Splitting
    table: DistanceTable = field(default_factory=DistanceTable)

    @property
    def name(self) -> str:
        return f"attention_{self.layout.name}"

    @property
    def group(self) -> int:
        return len(self.queries) // self.layout.heads

    def emit(
        self,
        k: Kernel,
        segments: Pointer,
        page_offset: Int,
        y: Pointer,
        partials: Pointer,
        q: Pointer,
        sinks: Pointer | None,
        slopes: Pointer | None = None,
        distance_bias: Pointer | None = None,
    ) -> None:
        """An item of work is a block of queries, with one page if its sequence is split and otherwise with all.

        A block's rows are the queries of neighbouring tokens that share a key head.
        """
        layout, heads, size = self.layout, len(self.queries), self.layout.value_size
        splits = Splits(k, self.splitting, segments, partials)
        biases = Biases(slopes, distance_bias, self.table) if slopes or distance_bias or layout.bias_rows else None
        block, running = _Block(self, k, biases), Softmaxes(k, BLOCK_ROWS, self.splitting)
        outputs = k.scratch("int64", BLOCK_ROWS)  # of each row, counting its span's tokens' heads
        # The two kinds of item differ too much in size to share a list.
        for kind in k.range(2):
            split = kind.equals(1)
            items = partial(self._items, k, splits, split)
            for span, item in span_items(k, segments, items, k.balance):
                block_rows, blocks = self._blocks(k, span, split)
                part, (head, top) = item // blocks // layout.heads, self._place(item, block_rows, blocks)
                next_head, next_top = self._place(item + 1, block_rows, blocks)
                rows, results = (span.rows * self.group - top).min(block_rows), y + span.first_row * heads * size
                for row in k.range(rows):
                    token, query_head = self._query(head, top + row)
                    sees_up_to = span.position + span.previews.select(span.rows - 1, token)
                    block.start(row, q, span.first_row + token, query_head, sees_up_to)
                    outputs[row] = token * heads + query_head
                    running.start(row, self.splitting.sink(sinks, span.first_row + token, query_head))
                oldest = first_key(self.splitting.mask, block.positions[0])
                first_page = split.select(splits.first_page(span) + part, oldest // PAGE_TOKENS)
                end = split.select(span.position + span.rows, block.positions[rows - 1] + 1)
                for page in k.range(first_page, split.select(first_page + 1, end.ceil_div(PAGE_TOKENS))):
                    cached = layout.head(span, page_offset, page, head)
                    keys = (end - page * PAGE_TOKENS).min(PAGE_TOKENS)
                    block.weigh(rows, cached, page * PAGE_TOKENS, keys)
                    for lanes in k.vectors(split.select(0, rows)):
                        running.merge_weights(lanes, block.maxima[lanes], block.totals[lanes])
                    for row, values in block.weighted_values(rows, cached, keys):
                        with k.when(~split):
                            running.merge_values(row, values)
                            # Queries and results lie far apart, and often in another core's cache.
                            with k.when(page.equals(first_page)):
                                token, query_head = self._query(next_head, next_top + row)
                                coming = self.queries.at(q, span.first_row + token, query_head)
                                coming.prefetch_all(self.queries.size, level=2)
                            with k.when((page + 1) * PAGE_TOKENS >= end):
                                (results + outputs[row] * size).prefetch_all(size, level=2)
                        with k.when(split):
                            kept = splits.partial(span, outputs[row], part)
                            kept.max[0], kept.total[0] = block.maxima[row], block.totals[row]
                            for lanes in k.vectors(size):
                                kept.values[lanes] = values[lanes]
                for row in k.range(split.select(0, rows)):
                    running.finish(row, results + outputs[row] * size)

    def _place(self, item: Int, block_rows: Int, blocks: Int) -> tuple[Int, Int]:
        """An item's key head, and its first row among that head's."""
        return item // blocks % self.layout.heads, from_both_ends(item % blocks, blocks) * block_rows

    def _query(self, head: Int, row: Int) -> tuple[Int, Int]:
        """The token and the query head in this row of a key head's."""
        return row // self.group, head * self.group + row % self.group

    def _blocks(self, k: Kernel, span: Span, split: Bool) -> tuple[Int, Int]:
        """Their size, and their number for each key head. A large team gets smaller ones."""
        height = k.target.unit(self.layout.dtype).height
        fair = (span.rows * len(self.queries) // (ITEMS_PER_THREAD * height * k.threads)).max(1) * height
        rows = split.select(BLOCK_ROWS, fair.min(BLOCK_ROWS))
        return rows, (span.rows * self.group).ceil_div(rows)

    def _items(self, k: Kernel, splits: Splits, split: Bool, span: Span) -> Int:
        is_split = splits.has(span)
        parts = split.select(is_split.select(splits.page_count(span), 0), is_split.select(0, k.index(1)))
        return parts * self.layout.heads * self._blocks(k, span, split)[1]


class _Block:
    """A block of queries, and their softmax over one page."""

    def __init__(self, kernel: AttentionKernel, k: Kernel, biases: Biases | None) -> None:
        self._kernel, self._k, self._layout, self._biases = kernel, k, kernel.layout, biases
        self._keys = kernel.layout.tile(k.target, kernel.layout.keys)
        self._values = kernel.layout.tile(k.target, kernel.layout.values)
        self._int8 = kernel.layout if isinstance(kernel.layout, Int8Layout) else None
        self._value_panels = kernel.layout.values.count(kernel.layout.value_size)
        self._queries, self._weights = (
            tile.staged(k.scratch("byte", tile.staged_bytes(BLOCK_ROWS)), BLOCK_ROWS)
            for tile in (self._keys, self._values)
        )
        self._scores = BlockProduct(k, self._keys, BLOCK_ROWS, kernel.layout.keys.count(PAGE_TOKENS))
        self._results = BlockProduct(k, self._values, BLOCK_ROWS, self._value_panels)
        self.maxima, self.totals = (k.scratch("float32", BLOCK_ROWS) for _ in range(2))
        self.positions = k.scratch("int64", BLOCK_ROWS)
        if biases:
            self._tokens, self._heads = (k.scratch("int64", BLOCK_ROWS) for _ in range(2))

    def start(self, row: Int, q: Pointer, token: Int, head: Int, position: Int) -> None:
        """`token` counts the rows of the pass."""
        query, factor = self._kernel.queries.at(q, token, head), self._kernel.scale * BITS_PER_NAT
        if self._int8:
            size = self._layout.keys.depth
            rotate(self._k, rotated := self._k.scratch("float32", size), query, size)
            query, factor = rotated, factor / rotation_gain(size)
        self._keys.stage(self._k, self._queries, row, lambda lanes: query[lanes] * factor)
        self.positions[row] = position
        if self._biases:
            self._tokens[row], self._heads[row] = token, head

    def weigh(self, rows: Int, cached: Pointer, first_position: Int, keys: Int) -> None:
        k = self._k
        if self._int8:
            # The tiles fetch ahead only as they read panels, which would leave a gap in the stream.
            (cached + (k.target.stream_ahead_bytes - self._int8.scale_bytes)).prefetch_all(self._int8.scale_bytes)
        for top, height in self._scores.tiles(self._queries, rows, cached, keys.ceil_div(self._layout.keys.width)):
            # Each loop over the rows has one long chain of dependent steps, which the next row's can overlap.
            for row in k.range(top, top + height):
                self._mask(row, cached, first_position, keys)
            for row in k.range(top, top + height):
                self._exponentiate(row, cached, keys)

    def weighted_values(self, rows: Int, cached: Pointer, keys: Int) -> Iterator[tuple[Int, Pointer]]:
        values, steps = self._layout.value_panels(self._k, cached, keys), self._values.steps_for(keys)
        for top, height in self._results.tiles(self._weights, rows, values, self._value_panels, steps):
            for row in self._k.range(top, top + height):
                yield row, self._results.sums(row)

    def _mask(self, row: Int, cached: Pointer, first_position: Int, keys: Int) -> None:
        """Finishes a row's scores, with −∞ for the keys that it may not see, and finds their maximum."""
        k, kernel, scores = self._k, self._kernel, self._scores.sums(row)
        last = self.positions[row] - first_position
        first = first_key(kernel.splitting.mask, self.positions[row]) - first_position
        maxima, sees_all = Variable(k.vector(NO_MAX)), (first <= 0) & (last >= PAGE_TOKENS - 1)
        if self._int8:
            for lanes in map(Lanes, k.range(0, keys, k.lanes)):
                scores[lanes] *= widened(self._int8.key_scales(cached)[lanes], "bfloat16")
        if kernel.softcap:
            cap = kernel.softcap * BITS_PER_NAT
            for lanes in map(Lanes, k.range(0, keys, k.lanes)):
                scores[lanes] = tanh(scores[lanes] * (1 / cap)) * cap
        if self._biases:
            head = self._heads[row]
            by_key = self._layout.key_biases(cached, head % kernel.group) if self._layout.bias_rows else None
            self._biases.add(k, scores, keys, self._tokens[row], head, last, by_key)
        with k.when(sees_all):
            for lanes in k.whole_vectors(PAGE_TOKENS):
                maxima.value = maxima.value.max(scores[lanes])
        with k.when(~sees_all):
            slots = Variable(k.lane_numbers())
            for lanes in map(Lanes, k.range(0, keys, k.lanes)):
                seen = (slots.value >= first.resized(I32)) & (slots.value <= last.resized(I32))
                scores[lanes] = score = seen.select(scores[lanes], -math.inf)
                maxima.value = maxima.value.max(score)
                slots.value += k.lanes
        self.maxima[row] = maxima.value.across(Float.max)

    def _exponentiate(self, row: Int, cached: Pointer, keys: Int) -> None:
        scores, row_max, totals = self._scores.sums(row), self.maxima[row], Variable(self._k.vector(0.0))

        def weights(lanes: Lanes) -> Float:
            weight = exp2(scores[lanes] - row_max, self._layout.dtype)
            totals.value += weight
            if not self._int8:
                return weight
            # A hidden key's scale may be a NaN that a rewind left there.
            return (weight > 0.0).select(weight * widened(self._int8.value_scales(cached)[lanes], "bfloat16"), 0.0)

        self._values.stage(self._k, self._weights, row, weights, keys)
        self.totals[row] = totals.value.across(Float.__add__)
