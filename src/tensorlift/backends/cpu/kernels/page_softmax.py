"""Attention's softmax, a page at a time.

Each page's softmax is taken on its own and then merged into the row's, and pages start at fixed positions. A row's
sums therefore depend neither on how its sequence was cut into passes, nor on which threads took its pages.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tensorlift.arithmetic import ceil_div, round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.int8_cache import rotate, rotation_gain
from tensorlift.backends.cpu.kernels.maths import exp2
from tensorlift.backends.cpu.kernels.spans import Span, span_items, spans
from tensorlift.backends.cpu.values import Bool, Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.backends.image import MAX_ROWS, PAGE_TOKENS
from tensorlift.specs import Mask

# Scores are kept in bits, as exponents of 2.
BITS_PER_NAT = 1 / math.log(2)
# Stands in for the maximum of no scores. Unlike −∞, it can be subtracted from itself.
NO_MAX = -3e38
# A sequence with at most this many tokens in a pass has too few queries to go round, so threads share its pages.
SPLIT_TOKENS = 8
# Of tokens times their pages, a pass splits at most this many. That is plenty of work for any team.
_MOST_SPLIT = 8192


class Softmaxes:
    """Some rows' softmaxes over the pages so far: their weighted values, greatest scores and sums of weights."""

    def __init__(self, k: Kernel, rows: int, splitting: "Splitting") -> None:
        self._k, self._size, self._splitting = k, splitting.value_size, splitting
        self._values = k.scratch("float32", rows * round_up(self._size, 16))
        self._maxima, self._totals, self._kept, self._added = (k.scratch("float32", rows) for _ in range(4))

    def _row(self, row: Index) -> Pointer:
        return self._values + row * round_up(self._size, 16)

    def start(self, row: Index, sink: Float | None) -> None:
        self._maxima[row] = NO_MAX if sink is None else (sink * BITS_PER_NAT).max(NO_MAX)
        self._totals[row] = 0.0 if sink is None else 1.0
        for lanes in self._k.vectors(self._size):
            self._row(row)[lanes] = 0.0

    def merge_weights(self, rows: Lanes | Index, page_max: Float, page_total: Float) -> None:
        """Of one row, or of a vector of rows. Their values follow."""
        own_max = self._maxima[rows]
        rises, lesser = page_max > own_max, exp2(-abs(page_max - own_max))
        kept, added = rises.select(lesser, 1.0), rises.select(1.0, lesser)
        self._maxima[rows] = own_max.max(page_max)
        self._totals[rows] = self._totals[rows].fma(kept, page_total * added)
        self._kept[rows], self._added[rows] = kept, added

    def merge_values(self, row: Index, page_values: Pointer) -> None:
        values, kept, added = self._row(row), self._kept[row], self._added[row]
        for lanes in self._k.vectors(self._size):
            values[lanes] = values[lanes].fma(kept, page_values[lanes] * added)

    def finish(self, row: Index, y: Pointer) -> None:
        values, inverse = self._row(row), 1.0 / self._totals[row]
        if self._splitting.may_be_empty:
            inverse = self._totals[row].equals(0.0).select(0.0, inverse)
        if self._splitting.is_rotated:
            rotate(self._k, y, values, self._size)
            values, inverse = y, inverse * (1 / rotation_gain(self._size))
        for lanes in self._k.vectors(self._size):
            y[lanes] = values[lanes] * inverse


def first_key(mask: Mask, position: Int) -> Int:
    first = position.k.index(0) if mask.window is None else (position - mask.window + 1).max(0)
    return first if mask.chunk is None else first.max(position // mask.chunk * mask.chunk)


class Partial(NamedTuple):
    """One row's softmax over one page."""

    values: Pointer
    max: Pointer
    total: Pointer


@dataclass(frozen=True)
class Splitting:
    """A layer's softmaxes, and the room for those of sequences whose pages threads share."""

    heads: int
    value_size: int
    mask: Mask
    context: int
    may_be_empty: bool = False  # biases may hide every key from a query
    sink_stride: int = 0
    is_rotated: bool = False  # the cached values are, so the results are rotated back

    @property
    def token_pages(self) -> int:
        pages = ceil_div(self.context, PAGE_TOKENS)
        return min(MAX_ROWS * pages, max(pages, _MOST_SPLIT))

    @property
    def partial_floats(self) -> int:
        return round_up(self.value_size + 2, 16)

    @property
    def bytes(self) -> int:
        return 4 * self.token_pages * self.heads * self.partial_floats

    def sink(self, sinks: Pointer | None, row: Int, head: Int) -> Float | None:
        return sinks[row * self.sink_stride + head] if sinks else None


class Splits:
    """Which of a pass's sequences are split, and where their softmaxes lie."""

    def __init__(self, k: Kernel, splitting: Splitting, segments: Pointer, partials: Pointer) -> None:
        self._splitting, self._partials = splitting, partials
        self._starts, used = k.scratch("int64", MAX_ROWS), Variable(k.index(0))
        for span in spans(k, segments):
            pages = self.page_count(span)
            end = used.value + span.rows * pages
            is_split = (span.rows <= SPLIT_TOKENS) & (pages > 1) & (end <= splitting.token_pages)
            self._starts[span.number] = is_split.select(used.value, -1)
            used.value = is_split.select(end, used.value)

    def has(self, span: Span) -> Bool:
        return self._starts[span.number] >= 0

    def first_page(self, span: Span) -> Int:
        return first_key(self._splitting.mask, span.position) // PAGE_TOKENS

    def page_count(self, span: Span) -> Int:
        return (span.position + span.rows).ceil_div(PAGE_TOKENS) - self.first_page(span)

    def partial(self, span: Span, output: Int, part: Int) -> Partial:
        """`output` counts the span's tokens' heads, and `part` its pages."""
        splitting = self._splitting
        number = self._starts[span.number] * splitting.heads + output * self.page_count(span) + part
        values = self._partials + number * splitting.partial_floats
        return Partial(values, values + splitting.value_size, values + (splitting.value_size + 1))


@dataclass(frozen=True)
class MergeKernel:
    """Finishes the sequences that were split."""

    name: ClassVar[str] = "merge_pages"

    splitting: Splitting

    def emit(self, k: Kernel, segments: Pointer, y: Pointer, partials: Pointer, sinks: Pointer | None) -> None:
        heads, size = self.splitting.heads, self.splitting.value_size
        splits, running = Splits(k, self.splitting, segments, partials), Softmaxes(k, 1, self.splitting)

        def outputs(span: Span) -> Int:
            return splits.has(span).select(span.rows * heads, 0)

        for span, output in span_items(k, segments, outputs, k.share):
            running.start(0, self.splitting.sink(sinks, span.first_row + output // heads, output % heads))
            for part in k.range(splits.page_count(span)):
                page = splits.partial(span, output, part)
                running.merge_weights(0, page.max[0], page.total[0])
                running.merge_values(0, page.values)
            running.finish(0, y + (span.first_row * heads + output) * size)
