"""Attention over a paged cache, one page of scores at a time.

Each page's softmax is taken on its own and then merged into the row's, and pages start at fixed positions. A row's
sums therefore depend neither on how its sequence was cut into passes, nor on which threads took its pages.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import fraction_of_peak, narrowed, tanh
from tensorlift.backends.cpu.kernels.pages import PageLayout, head_in_page
from tensorlift.backends.cpu.kernels.products import FloatProduct
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.spans import Span, spans
from tensorlift.backends.cpu.values import I32, Bool, Float, Int, Lanes, Pointer, Variable
from tensorlift.backends.image import PAGE_TOKENS
from tensorlift.specs import Mask

# Scores are kept in bits, as exponents of 2.
BITS_PER_NAT = 1 / math.log(2)
# Stands in for the maximum of no scores. Unlike −∞, it can be subtracted from itself.
NO_PEAK = -3e38
# This many tiles of queries share each page, which is then read and widened once for all of them.
BLOCK_TILES = 12
# A pass of one sequence with at most this many tokens has too few queries to go round, so threads share its pages.
SPLIT_TOKENS = 8


class _Softmax:
    """A row's softmax over some pages, in memory: its weighted values, its peak score and the sum of its weights."""

    def __init__(self, records: Pointer, number: Int, size: int) -> None:
        self._k, self._size, self.values = records.k, size, records + number * self.floats(size)

    @staticmethod
    def floats(size: int) -> int:
        return -(-(size + 2) // 16) * 16

    @property
    def peak_and_total(self) -> tuple[Float, Float]:
        return self.values[self._size], self.values[self._size + 1]

    def start(self, sink: Float | None) -> None:
        self.values[self._size], self.values[self._size + 1] = (
            (NO_PEAK, 0.0) if sink is None else ((sink * BITS_PER_NAT).max(NO_PEAK), 1.0)
        )
        for lanes in self._k.vectors(self._size):
            self.values[lanes] = 0.0

    def assign(self, values: Pointer, peak: Float, total: Float) -> None:
        self.values[self._size], self.values[self._size + 1] = peak, total
        for lanes in self._k.vectors(self._size):
            self.values[lanes] = values[lanes]

    def merge(self, values: Pointer, peak: Float, total: Float) -> None:
        own_peak, own_total = self.peak_and_total
        rises, lesser = peak > own_peak, fraction_of_peak(-abs(peak - own_peak))
        old, new = rises.select(lesser, 1.0), rises.select(1.0, lesser)
        self.values[self._size], self.values[self._size + 1] = (
            own_peak.max(peak),
            own_total.times_plus(old, total * new),
        )
        for lanes in self._k.vectors(self._size):
            self.values[lanes] = self.values[lanes].times_plus(old, values[lanes] * new)

    def finish(self, y: Pointer) -> None:
        inverse = 1.0 / self.peak_and_total[1]
        for lanes in self._k.vectors(self._size):
            y[lanes] = self.values[lanes] * inverse


def from_both_ends(turn: Int, blocks: Int) -> Int:
    """The block to take at this turn. Under a causal mask their work rises or falls, and this order evens it out."""
    return (turn % 2).equals(0).select(turn // 2, blocks - 1 - turn // 2)


def _first_key(mask: Mask, position: Int) -> Int:
    first = position.k.index(0) if mask.window is None else (position - mask.window + 1).max(0)
    return first if mask.chunk is None else first.max(position // mask.chunk * mask.chunk)


def _split(mask: Mask, count: Int, span: Span) -> tuple[Bool, Int, Int]:
    """Whether threads share a span's pages, the first of those, and their number."""
    first = _first_key(mask, span.position) // PAGE_TOKENS
    pages = (span.position + span.rows).ceil_div(PAGE_TOKENS) - first
    return count.equals(1) & (span.rows <= SPLIT_TOKENS) & (pages > 1), first, pages


def partial_floats(heads: int, value_size: int, context: int) -> int:
    """Room for a softmax of each token, head and page of a split pass."""
    return SPLIT_TOKENS * heads * -(-context // PAGE_TOKENS) * _Softmax.floats(value_size)


@dataclass(frozen=True)
class AttentionKernel:
    layout: PageLayout
    queries: Runs
    scale: float
    mask: Mask
    softcap: float | None

    @property
    def name(self) -> str:
        return f"attention_{self.layout.dtype}"

    def emit(
        self,
        k: Kernel,
        count: Int,
        segments: Pointer,
        pool: Int,
        offset: Int,
        y: Pointer,
        partials: Pointer,
        q: Pointer,
        *sinks: Pointer,
    ) -> None:
        """A block's rows are the queries of neighbouring tokens that share a key head."""
        layout, height, size = self.layout, k.target.tile_rows, self.layout.value_size
        group, work = len(self.queries) // layout.heads, _BlockWork(self, k)
        running = k.scratch("float32", BLOCK_TILES * height * _Softmax.floats(size))
        for span in spans(k, count, segments):
            split, first_page, pages = _split(self.mask, count, span)
            # A large team gets smaller blocks, so that each thread has several.
            fair = (span.rows * group * layout.heads // (4 * height * k.threads)).max(1).min(BLOCK_TILES)
            block_rows = split.select(BLOCK_TILES, fair) * height
            blocks = (span.rows * group).ceil_div(block_rows)
            for item in k.balance(split.select(pages, 1) * layout.heads * blocks):
                part, head, turn = item // blocks // layout.heads, item // blocks % layout.heads, item % blocks
                top = from_both_ends(turn, blocks) * block_rows
                present = (span.rows * group - top).min(block_rows)
                for row in k.range(present):
                    token, query_head = (top + row) // group, head * group + (top + row) % group
                    sees_up_to = span.position + span.previews.select(span.rows - 1, token)
                    work.start(row, self.queries.at(q, span.first_row + token, query_head), sees_up_to)
                    work.outputs[row] = (span.first_row + token) * len(self.queries) + query_head
                    _Softmax(running, row, size).start(sinks[0][query_head] if sinks else None)
                begin = split.select(first_page + part, _first_key(self.mask, work.positions[0]) // PAGE_TOKENS)
                end = split.select(span.position + span.rows, work.positions[present - 1] + 1)
                for page in k.range(begin, split.select(begin + 1, end.ceil_div(PAGE_TOKENS))):
                    cached = head_in_page(layout, span, pool, offset, page, head)
                    keys = (end - page * PAGE_TOKENS).min(PAGE_TOKENS)
                    for first, rows in work.attend(present, cached, page * PAGE_TOKENS, keys):
                        for row in k.range(first, first + rows):
                            with k.when(split):
                                _Softmax(partials, work.outputs[row] * pages + part, size).assign(*work.result(row))
                            with k.when(~split):
                                _Softmax(running, row, size).merge(*work.result(row))
                for row in k.range(split.select(0, present)):
                    _Softmax(running, row, size).finish(y + work.outputs[row] * size)


@dataclass(frozen=True)
class MergeKernel:
    """Finishes a split pass, and does nothing in any other."""

    name: ClassVar[str] = "merge_pages"
    heads: int
    value_size: int
    mask: Mask

    def emit(self, k: Kernel, count: Int, segments: Pointer, y: Pointer, partials: Pointer, *sinks: Pointer) -> None:
        size = self.value_size
        running = _Softmax(k.scratch("float32", _Softmax.floats(size)), k.index(0), size)
        for span in spans(k, count, segments):
            split, _, pages = _split(self.mask, count, span)
            for output in k.share(split.select(span.rows * self.heads, 0)):
                running.start(sinks[0][output % self.heads] if sinks else None)
                for part in k.range(pages):
                    page = _Softmax(partials, output * pages + part, size)
                    running.merge(page.values, *page.peak_and_total)
                running.finish(y + output * size)


class _BlockWork:
    """The softmax of a block of queries over one page."""

    def __init__(self, kernel: AttentionKernel, k: Kernel) -> None:
        self._kernel, self._k, self._layout = kernel, k, kernel.layout
        layout, rows = kernel.layout, BLOCK_TILES * k.target.tile_rows
        self._scores = FloatProduct(k, layout.keys, layout.keys.count(PAGE_TOKENS), BLOCK_TILES)
        self._values = FloatProduct(k, layout.values, layout.values.count(layout.value_size), BLOCK_TILES)
        self._peaks, self._totals = (k.scratch("float32", rows) for _ in range(2))
        self.positions, self.outputs = (k.scratch("int64", rows) for _ in range(2))

    def start(self, row: Int, query: Pointer, position: Int) -> None:
        def write(staged: Pointer) -> None:
            for lanes in self._k.vectors(self._layout.key_size):
                staged[lanes] = narrowed(query[lanes] * (self._kernel.scale * BITS_PER_NAT), staged.dtype)

        self._scores.stage(row, write)
        self.positions[row] = position

    def attend(self, present: Int, cached: Pointer, first_position: Int, keys: Int) -> Iterator[tuple[Int, Int]]:
        """Yields the first row and the height of each tile that has its result."""
        k, layout = self._k, self._layout
        for top, height in self._scores.tiles(present, cached, keys.ceil_div(layout.panel_width)):
            # Each loop over the rows has one long chain of dependent steps, which the next row's can overlap.
            for row in k.range(top, top + height):
                self._mask(row, first_position, keys)
            for row in k.range(top, top + height):
                self._values.stage(row, partial(self._weigh, row, keys))
        for top, height in self._values.tiles(present, cached + layout.key_bytes, depth=keys):
            yield top, height

    def result(self, row: Int) -> tuple[Pointer, Float, Float]:
        return self._values.sums(row), self._peaks[row], self._totals[row]

    def _mask(self, row: Int, first_position: Int, keys: Int) -> None:
        """Finishes a row's scores, with −∞ for the keys that it may not see, and finds their peak."""
        k, kernel, scores = self._k, self._kernel, self._scores.sums(row)
        last = self.positions[row] - first_position
        first = _first_key(kernel.mask, self.positions[row]) - first_position
        peaks, sees_all = Variable(k.vector(NO_PEAK)), (first <= 0) & (last >= PAGE_TOKENS - 1)
        if kernel.softcap:
            cap = kernel.softcap * BITS_PER_NAT
            for lanes in map(Lanes, k.range(0, keys, k.lanes)):
                scores[lanes] = tanh(scores[lanes] * (1 / cap)) * cap
        with k.when(sees_all):
            for lanes in k.whole_vectors(PAGE_TOKENS):
                peaks.value = peaks.value.max(scores[lanes])
        with k.when(~sees_all):
            slots = Variable(k.lane_numbers())
            for lanes in map(Lanes, k.range(0, keys, k.lanes)):
                seen = (slots.value >= first.resized(I32)) & (slots.value <= last.resized(I32))
                scores[lanes] = score = seen.select(scores[lanes], -math.inf)
                peaks.value = peaks.value.max(score)
                slots.value += k.lanes
        self._peaks[row] = peaks.value.across(Float.max)

    def _weigh(self, row: Int, keys: Int, weights: Pointer) -> None:
        k, scores, peak = self._k, self._scores.sums(row), self._peaks[row]
        totals = Variable(k.vector(0.0))
        for start in k.range(0, keys, k.lanes):
            weight = fraction_of_peak(scores[Lanes(start)] - peak, self._layout.dtype)
            weights[Lanes(start)] = narrowed(weight, weights.dtype)
            totals.value += weight
        self._totals[row] = totals.value.across(Float.__add__)
