"""Attention over a paged cache, one page of scores at a time.

A page holds the keys and values of PAGE_TOKENS positions, both as panels, so that both products are register tiles.
Each page's softmax is taken on its own and then merged into the row's, and pages start at fixed positions, so a
row's sums do not depend on how its sequence was cut into passes.
"""

import math
from dataclasses import dataclass

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.image import PAGE_TOKENS
from tensorlift.backends.cpu.kernels.maths import exp, narrowed, tanh
from tensorlift.backends.cpu.kernels.rows import Runs
from tensorlift.backends.cpu.kernels.spans import Span, spans
from tensorlift.backends.cpu.kernels.tile import Tile, row_stride, row_type
from tensorlift.backends.cpu.values import I32, Float, Int, Lanes, Pointer, Variable
from tensorlift.specs import Mask
from tensorlift.weights.packing import FloatType, Panels

# Stands in for the maximum of no scores. Unlike −∞, it can be subtracted from itself.
NO_PEAK = -3e38


@dataclass(frozen=True)
class PageLayout:
    """One layer's part of a page: for each head, its key panels and then its value panels."""

    dtype: FloatType
    panel_width: int
    heads: int
    key_size: int
    value_size: int

    @property
    def keys(self) -> Panels:
        return Panels(self.dtype, self.panel_width, self.key_size)

    @property
    def values(self) -> Panels:
        return Panels(self.dtype, self.panel_width, PAGE_TOKENS)

    @property
    def key_bytes(self) -> int:
        return self.keys.count(PAGE_TOKENS) * self.keys.bytes

    @property
    def head_bytes(self) -> int:
        return self.key_bytes + self.values.count(self.value_size) * self.values.bytes

    @property
    def bytes(self) -> int:
        return self.heads * self.head_bytes


def _head_in_page(layout: PageLayout, span: Span, pool: Int, offset: Int, page: Int, head: Int) -> Pointer:
    return span.pools[pool].as_pointer("int64")[page].as_pointer("byte") + (offset + head * layout.head_bytes)


@dataclass(frozen=True)
class StoreKernel:
    """Adds a pass's keys and values to the cache."""

    layout: PageLayout
    keys: Runs
    values: Runs

    @property
    def name(self) -> str:
        return f"store_keys_{self.layout.dtype}"

    def emit(
        self, k: Kernel, count: Int, segments: Pointer, pool: Int, offset: Int, keys: Pointer, values: Pointer
    ) -> None:
        layout, width, per_step = self.layout, self.layout.panel_width, self.layout.keys.per_step
        for span in spans(k, count, segments):
            for item in k.share(layout.heads * span.rows):
                head, token = item // span.rows, item % span.rows
                position, row = span.position + token, span.first_row + token
                page, slot = (
                    _head_in_page(layout, span, pool, offset, position // PAGE_TOKENS, head),
                    position % PAGE_TOKENS,
                )

                key = self.keys.at(keys, row, head)
                target = page.cast(layout.dtype) + (slot // width * layout.keys.elements + slot % width * per_step)
                for d in k.range(layout.key_size):
                    target[d // per_step * (width * per_step) + d % per_step] = narrowed(key[d], layout.dtype)

                value = self.values.at(values, row, head)
                target = (page + layout.key_bytes).cast(layout.dtype) + (
                    slot // per_step * (width * per_step) + slot % per_step
                )
                for d in k.range(layout.value_size):
                    element = target + (d // width * layout.values.elements + d % width * per_step)
                    element[0] = narrowed(value[d], layout.dtype)
                    if per_step == 2:
                        # The last token's partner is read too, with weight zero, and may be left from before a rewind.
                        with k.when(token.equals(span.rows - 1) & (slot % 2).equals(0)):
                            element[1] = 0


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
        self, k: Kernel, count: Int, segments: Pointer, pool: Int, offset: Int, y: Pointer, q: Pointer, *sinks: Pointer
    ) -> None:
        """A tile's rows are the queries of neighbouring tokens that share a key head."""
        layout, height = self.layout, k.target.tile_rows
        group = len(self.queries) // layout.heads
        work = _TileWork(self, k)
        for span in spans(k, count, segments):
            tiles = (span.rows * group).ceil_div(height)
            for item in k.balance(layout.heads * tiles):
                # Later tokens take longer, so tiles are taken from both ends in turn.
                head, turn = item // tiles, item % tiles
                top = (turn % 2).equals(0).select(turn // 2, tiles - 1 - turn // 2) * height
                present = (span.rows * group - top).min(height)
                for row in k.range(present):
                    token, query_head = (top + row) // group, head * group + (top + row) % group
                    source = self.queries.at(q, span.first_row + token, query_head)
                    work.start(row, source, span.position + token, sinks[0][query_head] if sinks else None)
                begin, end = self.first_key(work.positions[0]), work.positions[present - 1] + 1
                for page in k.range(begin // PAGE_TOKENS, end.ceil_div(PAGE_TOKENS)):
                    cached = _head_in_page(layout, span, pool, offset, page, head)
                    work.add_page(present, cached, page * PAGE_TOKENS, (end - page * PAGE_TOKENS).min(PAGE_TOKENS))
                for row in k.range(present):
                    token, query_head = (top + row) // group, head * group + (top + row) % group
                    work.finish(
                        row, y + ((span.first_row + token) * len(self.queries) + query_head) * layout.value_size
                    )

    def first_key(self, position: Int) -> Int:
        first = position.k.index(0) if self.mask.window is None else (position - self.mask.window + 1).max(0)
        return first if self.mask.chunk is None else first.max(position // self.mask.chunk * self.mask.chunk)


class _TileWork:
    """A tile's running softmax: for each row its peak score, the sum of its weights and its weighted values."""

    def __init__(self, kernel: AttentionKernel, k: Kernel) -> None:
        self._kernel, self._k, self._layout = kernel, k, kernel.layout
        layout, height, dtype = kernel.layout, k.target.tile_rows, row_type(k.target, kernel.layout.dtype)
        self._value_width = layout.values.count(layout.value_size) * layout.panel_width
        self._score_tile = Tile(layout.keys, row_stride(layout.key_size), PAGE_TOKENS)
        self._value_tile = Tile(layout.values, row_stride(PAGE_TOKENS), self._value_width)
        self._queries = k.scratch(dtype, height * self._score_tile.row_stride)
        self._scores = k.scratch("float32", height * PAGE_TOKENS)
        self._weights = k.scratch(dtype, height * self._value_tile.row_stride)
        self._page_values, self._values = (k.scratch("float32", height * self._value_width) for _ in range(2))
        self._peaks, self._totals, self._page_peaks, self._page_totals = (
            k.scratch("float32", height) for _ in range(4)
        )
        self.positions = k.scratch("int64", height)

    def start(self, row: Int, query: Pointer, position: Int, sink: Float | None) -> None:
        k, staged = self._k, self._queries + row * self._score_tile.row_stride
        for lanes in k.vectors(self._layout.key_size):
            staged[lanes] = narrowed(query[lanes], staged.dtype)
        staged[self._layout.key_size] = 0
        self.positions[row] = position
        self._peaks[row], self._totals[row] = (NO_PEAK, 0.0) if sink is None else (sink.max(NO_PEAK), 1.0)
        for lanes in k.vectors(self._value_width):
            (self._values + row * self._value_width)[lanes] = 0.0

    def add_page(self, present: Int, cached: Pointer, first_position: Int, keys: Int) -> None:
        k, layout, width = self._k, self._layout, self._layout.panel_width
        for number in k.range(keys.ceil_div(width)):
            panel, scores = cached + number * layout.keys.bytes, self._scores + number * width
            self._score_tile.multiply(
                k, present, layout.keys.steps, self._queries, panel, scores, self._score_tile.streaming(panel)
            )
        for row in k.range(present):
            self._weigh(row, first_position, keys)
        for number in k.range(self._value_width // width):
            panel, sums = cached + (number * layout.values.bytes + layout.key_bytes), self._page_values + number * width
            steps = keys.ceil_div(layout.values.per_step)
            self._value_tile.multiply(k, present, steps, self._weights, panel, sums, self._value_tile.streaming(panel))
        for row in k.range(present):
            self._merge(row)

    def _weigh(self, row: Int, first_position: Int, keys: Int) -> None:
        """Turns a row's scores into weights, which are zero for the keys that it may not see."""
        k, kernel = self._k, self._kernel
        scores, weights = self._scores + row * PAGE_TOKENS, self._weights + row * self._value_tile.row_stride
        last = (self.positions[row] - first_position).resized(I32)
        first = (kernel.first_key(self.positions[row]) - first_position).resized(I32)
        peaks, totals = Variable(k.vector(NO_PEAK)), Variable(k.vector(0.0))
        for start in k.range(0, keys, k.lanes):
            score, slots = scores[Lanes(start)], k.lane_numbers() + start.resized(I32)
            score = (
                tanh(score * (kernel.scale / kernel.softcap)) * kernel.softcap
                if kernel.softcap
                else score * kernel.scale
            )
            scores[Lanes(start)] = score = ((slots >= first) & (slots <= last)).select(score, -math.inf)
            peaks.value = peaks.value.max(score)
        peak = peaks.value.across(Float.max)
        for start in k.range(0, keys, k.lanes):
            weight = exp(scores[Lanes(start)] - peak)
            weights[Lanes(start)] = narrowed(weight, weights.dtype)
            totals.value += weight
        self._page_peaks[row], self._page_totals[row] = peak, totals.value.across(Float.__add__)

    def _merge(self, row: Int) -> None:
        peak = self._peaks[row].max(self._page_peaks[row])
        old, new = exp(self._peaks[row] - peak), exp(self._page_peaks[row] - peak)
        self._peaks[row], self._totals[row] = peak, self._totals[row] * old + self._page_totals[row] * new
        values, page_values = self._values + row * self._value_width, self._page_values + row * self._value_width
        for lanes in self._k.vectors(self._value_width):
            values[lanes] = values[lanes] * old + page_values[lanes] * new

    def finish(self, row: Int, y: Pointer) -> None:
        for lanes in self._k.vectors(self._layout.value_size):
            y[lanes] = (self._values + row * self._value_width)[lanes] / self._totals[row]
