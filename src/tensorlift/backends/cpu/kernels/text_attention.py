"""An encoder's attention. All of a text's keys and values are in the pass's buffers, so it keeps no pages."""

import math
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce
from typing import ClassVar, NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels import maths
from tensorlift.backends.cpu.kernels.flash import HELD, STREAMED, Block, Held, OnlineSoftmax
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.spans import span_items
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.values import I32, I64, Bool, Float, Index, Int, Lanes, Pointer
from tensorlift.backends.image import MAX_ROWS
from tensorlift.specs import Mask


class _Tokens(NamedTuple):
    """Neighbours in a text."""

    row: Int  # of the first, in the pass
    position: Int  # and in the text
    length: Int


class _Rounded(Pointer):
    """float32 memory that is read as bfloat16 would hold it."""

    def __add__(self, offset: Index) -> "_Rounded":
        return _Rounded(self.k, super().__add__(offset).raw)

    def __getitem__(self, at: Lanes | Index) -> Float:
        return maths.widened(maths.narrowed(super().__getitem__(at), "bfloat16"), "bfloat16")


@dataclass(frozen=True)
class TextAttentionKernel:
    """`biases` are the sinks and biases of `AttentionSpec`, each with a run for each head."""

    name: ClassVar[str] = "text_attention"

    queries: Runs
    keys: Runs
    values: Runs
    scale: float
    softcap: float | None
    mask: Mask
    product_type: str
    biases: tuple[tuple[str, Runs], ...] = ()
    buckets: tuple[int, ...] = ()

    def emit(
        self,
        k: Kernel,
        segments: Pointer,
        lengths: Pointer,
        y: Pointer,
        q: Pointer,
        keys: Pointer,
        values: Pointer,
        biases: Mapping[str, Pointer],
    ) -> None:
        """A segment holds the queries, and may be a part of its text. An item is a block of them, in one head."""
        heads, size, group = len(self.queries), self.values.size, len(self.queries) // len(self.values)
        for span, item in span_items(k, segments, lambda span: span.rows.ceil_div(HELD) * heads, k.balance):
            blocks = span.rows.ceil_div(HELD)
            head, skipped = item // blocks, item % blocks * HELD
            own = _Tokens(span.first_row + skipped, span.position + skipped, (span.rows - skipped).min(HELD))
            held = Held(k, own.length, self.queries.size, self.product_type)
            softmax = OnlineSoftmax(held if size == self.queries.size else Held(k, own.length, size, self.product_type))
            loaded = held.load(self._block(k, self.queries, q, own, head).rows)
            extras = _Extras(self, held, own, head, biases)
            extras.add_sinks(softmax)
            length = lengths.cast("int64")[span.number]
            for seen in self._visible(k, own, length):
                block = partial(self._block, k, tokens=seen, head=head // group, is_cold=length > MAX_ROWS)
                scores = held.dots(loaded, block(self.keys, keys), self.scale)
                extras.add_biases(scores, seen)
                extras.hide(scores, seen)
                softmax.add(scores, block(self.values, values))
            softmax.finish(Matrix(y + (own.row * heads + head) * size, heads * size), k.scratch("float32", HELD))

    def _block(
        self, k: Kernel, runs: Runs, base: Pointer, tokens: _Tokens, head: Int, is_cold: Bool | None = None
    ) -> Block:
        first = runs.at(base, tokens.row, head)
        is_rounded = k.target.unit(self.product_type).dtype == "bfloat16"
        return Block(Matrix(_Rounded(k, first.raw) if is_rounded else first, runs.stride), tokens.length, is_cold)

    def _visible(self, k: Kernel, queries: _Tokens, length: Int) -> Iterator[_Tokens]:
        """The keys that any of the queries sees, in blocks."""
        first, last = queries.position, queries.position + queries.length - 1
        (start, _), (_, stop) = _reach(self.mask, first, length), _reach(self.mask, last, length)
        for position in k.range(start, stop, STREAMED):
            yield _Tokens(queries.row - first + position, position, (stop - position).min(STREAMED))


def _reach(mask: Mask, query: Int, length: Int) -> tuple[Int, Int]:
    """The range of the keys that a query sees."""
    start, stop = query * 0, length
    if mask.window:
        start = start.max(query + 1 - mask.window)
    if ahead := 1 if mask.causal else mask.ahead:
        stop = stop.min(query + ahead)
    if mask.chunk:
        start, stop = start.max(query - query % mask.chunk), stop.min(query - query % mask.chunk + mask.chunk)
    return start, stop


class _Extras:
    """All that changes the scores [keys, queries] of one head."""

    def __init__(
        self, kernel: TextAttentionKernel, held: Held, queries: _Tokens, head: Int, bases: Mapping[str, Pointer]
    ) -> None:
        self._k, self._kernel, self._held, self._queries = held.k, kernel, held, queries
        self._rows = {name: Matrix(runs.at(bases[name], head * 0, head), runs.stride) for name, runs in kernel.biases}
        if kernel.mask != Mask():
            # Each query's range, counted from the first query. That fits 32 bits, and the keys end the text themselves.
            self._starts, self._stops = (held.k.scratch("int32", HELD) for _ in range(2))
            for number in held.k.range(HELD):
                start, stop = _reach(kernel.mask, queries.position + number, queries.position + (1 << 30))
                self._starts[number], self._stops[number] = ((x - queries.position).resized(I32) for x in (start, stop))

    def add_sinks(self, softmax: OnlineSoftmax) -> None:
        if sinks := self._rows.get("sinks"):
            for lanes in self._held.vectors():
                softmax.peaks[lanes] = self._by_query(sinks, lanes, 0).max(softmax.peaks[lanes])
                softmax.totals[lanes] = self._by_query(sinks, lanes, 0).differs(-math.inf).to_float()

    def add_biases(self, scores: Matrix, keys: _Tokens) -> None:
        k, cap = self._k, self._kernel.softcap
        if not cap and self._rows.keys() <= {"sinks"}:
            return
        buckets, shared = self._diagonals(keys)
        for row in k.range(keys.length):
            for lanes in self._held.vectors():
                score, diagonals = scores.row(row)[lanes], Lanes(lanes.start + STREAMED - row)
                terms = [maths.tanh(score * (1 / cap)) * cap if cap else score]
                if slopes := self._rows.get("slopes"):
                    distances = (self._queries.position + lanes.start - keys.position - row).resized(I32)
                    terms.append(abs((k.lane_numbers() + distances).to_float()) * -slopes.base[0])
                if table := self._rows.get("distance_bias"):
                    terms.append(shared[diagonals] if shared else self._by_query(table, lanes, buckets[diagonals]))
                if table := self._rows.get("key_distance_bias"):
                    terms.append(k.gather(table.row(keys.row + row), buckets[diagonals], None))
                if table := self._rows.get("key_bias"):
                    terms.append(table.row(keys.row + row)[0])
                scores.row(row)[lanes] = reduce(operator.add, terms)

    def hide(self, scores: Matrix, keys: _Tokens) -> None:
        if self._kernel.mask == Mask():
            return
        k, first = self._k, keys.position - self._queries.position
        latest_start, earliest_stop = self._starts[self._queries.length - 1], self._stops[0]
        with k.when((first.resized(I32) < latest_start) | ((first + keys.length).resized(I32) > earliest_stop)):
            for row in k.range(keys.length):
                key = (first + row).resized(I32)
                for lanes in self._held.vectors():
                    is_seen = (self._starts[lanes] <= key) & (self._stops[lanes] > key)
                    scores.row(row)[lanes] = is_seen.select(scores.row(row)[lanes], -math.inf)

    def _diagonals(self, keys: _Tokens) -> tuple[Pointer, Pointer | None]:
        """The bucket of each, and its bias if all queries share one table. Query i meets key j on i − j + STREAMED."""
        k, table = self._k, self._rows.get("distance_bias")
        buckets, shared = k.scratch("int32", HELD + STREAMED), None
        sizes = [runs.size for name, runs in self._kernel.biases if name.endswith("distance_bias")]
        if table and not table.stride:
            shared = k.scratch("float32", HELD + STREAMED)
        for diagonal in k.range(STREAMED + 1 - keys.length, HELD + STREAMED) if sizes else ():
            distance = self._queries.position - keys.position + diagonal - STREAMED
            if given := self._kernel.buckets:
                distance = k.table(given)[(distance + len(given) // 2).max(0).min(len(given) - 1)].resized(I64)
            bucket = distance.max(0).min(min(sizes) - 1)
            buckets[diagonal] = bucket.resized(I32)
            if table and shared:
                shared[diagonal] = table.base[bucket]
        return buckets, shared

    def _by_query(self, table: Matrix, lanes: Lanes, columns: Int | int) -> Float:
        """Lanes past the last query read its row."""
        k, queries = self._k, self._queries
        numbers = (k.lane_numbers() + k.index(lanes.start).resized(I32)).min((queries.length - 1).resized(I32))
        return k.gather(table.row(queries.row), numbers * table.stride + columns, None)
