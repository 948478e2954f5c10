"""The cache of keys and values.

A page holds PAGE_TOKENS positions, with keys and values both as panels, so that both of attention's products run on
the matrix unit.
"""

from dataclasses import dataclass
from typing import ClassVar, cast

from tensorlift.arithmetic import round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.int8_cache import ByteTile, quantise
from tensorlift.backends.cpu.kernels.maths import narrowed
from tensorlift.backends.cpu.kernels.runs import Runs
from tensorlift.backends.cpu.kernels.spans import Span, span_items
from tensorlift.backends.cpu.kernels.tile import FloatTile
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.values import I32, Int, Lanes, Pointer
from tensorlift.backends.image import PAGE_TOKENS
from tensorlift.plan.statics import FloatType
from tensorlift.weights.packing import Panels

# A head's keys lie a whole row apart, which is too far for the CPU to see the next one coming.
_ROWS_AHEAD = 8


@dataclass(frozen=True)
class PageLayout:
    """One layer's part of a page: for each head, its key panels, its value panels and its rows of key biases."""

    stores_values: ClassVar[bool] = True

    pool: int
    keys: Panels
    values: Panels
    heads: int
    value_size: int
    bias_rows: int = 0  # one for each query head of the group, in float32

    @property
    def dtype(self) -> FloatType:
        return self.keys.dtype

    @property
    def name(self) -> str:
        return self.dtype

    @property
    def key_bytes(self) -> int:
        return self.keys.count(PAGE_TOKENS) * self.keys.bytes

    @property
    def panel_bytes(self) -> int:
        return self.key_bytes + self.values.count(self.value_size) * self.values.bytes

    @property
    def head_bytes(self) -> int:
        return self.panel_bytes + 4 * self.bias_rows * PAGE_TOKENS

    @property
    def bytes(self) -> int:
        return self.heads * self.head_bytes

    def head(self, span: Span, offset: Int, page: Int, head: Int) -> Pointer:
        return span.pools[self.pool].as_pointer("int64")[page].as_pointer("byte") + (offset + head * self.head_bytes)

    def value_panels(self, k: Kernel, head: Pointer, keys: Int) -> Pointer:
        return head + self.key_bytes

    def tile(self, target: Target, panels: Panels) -> FloatTile:
        return FloatTile(target, panels, streams_rows=False)

    def key_biases(self, head: Pointer, member: Int) -> Pointer:
        return (head + self.panel_bytes).cast("float32") + member * PAGE_TOKENS


@dataclass(frozen=True)
class Int8Layout(PageLayout):
    """Its panels are `BytePanels`. Each head's are preceded by the scales of its keys, and then of its values."""

    scale_bytes: ClassVar[int] = 2 * 2 * PAGE_TOKENS

    @property
    def name(self) -> str:
        return f"int8_as_{self.dtype}"

    @property
    def head_bytes(self) -> int:
        return self.scale_bytes + super().head_bytes

    def head(self, span: Span, offset: Int, page: Int, head: Int) -> Pointer:
        return super().head(span, offset, page, head) + self.scale_bytes

    def tile(self, target: Target, panels: Panels) -> FloatTile:
        return ByteTile(target, panels)

    def key_scales(self, head: Pointer) -> Pointer:
        return (head + -self.scale_bytes).cast("bfloat16")

    def value_scales(self, head: Pointer) -> Pointer:
        return self.key_scales(head) + PAGE_TOKENS


@dataclass(frozen=True)
class StoreKernel:
    """Adds a pass's keys and values to the cache."""

    layout: PageLayout
    keys: Runs
    values: Runs
    bias_stride: int = 0

    @property
    def name(self) -> str:
        return f"store_keys_{self.layout.name}"

    def emit(
        self, k: Kernel, segments: Pointer, page_offset: Int, keys: Pointer, values: Pointer, key_bias: Pointer | None
    ) -> None:
        """An item of work is one head at the positions whose values share a word."""
        layout, per_step = self.layout, self.layout.values.per_step
        narrow_key = k.scratch(layout.dtype, layout.keys.steps * per_step)
        for lanes in k.vectors(layout.keys.steps * per_step - layout.keys.depth):
            (narrow_key + layout.keys.depth)[lanes] = 0

        def steps(span: Span) -> Int:
            return (span.position + span.rows).ceil_div(per_step) - span.position // per_step

        for span, item in span_items(k, segments, lambda span: layout.heads * steps(span), k.share):
            head, start = item // steps(span), (span.position // per_step + item % steps(span)) * per_step
            page, end = layout.head(span, page_offset, start // PAGE_TOKENS, head), span.position + span.rows
            for position in k.range(start.max(span.position), (start + per_step).min(end)):
                row, slot = span.first_row + position - span.position, position % PAGE_TOKENS
                key, value = self.keys.at(keys, row, head), self.values.at(values, row, head)
                with k.when(position + _ROWS_AHEAD < end):
                    for runs, base in (self.keys, keys), (self.values, values):
                        runs.at(base, row + _ROWS_AHEAD, head).prefetch_all(runs.size, level=2)
                if isinstance(layout, Int8Layout):
                    _store_codes(k, layout, page, slot, key, value)
                else:
                    self._store_key(k, page, slot, key, narrow_key)
                    if layout.stores_values:
                        self._store_value(k, page + layout.key_bytes, slot, value)
                if key_bias:
                    own = key_bias + (row * self.bias_stride + head * layout.bias_rows)
                    for member in k.range(layout.bias_rows):
                        layout.key_biases(page, member)[slot] = own[member]
            if layout.values.step_multiple > 1 and layout.stores_values and not isinstance(layout, Int8Layout):
                with k.when(start + per_step >= end):
                    self._clear_values_after(k, page + layout.key_bytes, start % PAGE_TOKENS // per_step)

    def _store_key(self, k: Kernel, panels: Pointer, slot: Int, key: Pointer, narrow: Pointer) -> None:
        """A key is one output of its panel, so it has one lane of each step."""
        layout, width = self.layout.keys, self.layout.keys.width
        for lanes in k.vectors(layout.depth):
            narrow[lanes] = narrowed(key[lanes], layout.dtype)
        lane = "float16" if layout.dtype == "float16" else "int32"
        target = (panels + slot // width * layout.bytes).cast(lane) + slot % width
        for step in k.range(layout.steps):
            target[step * width] = narrow.cast(lane)[step]

    def _clear_values_after(self, k: Kernel, panels: Pointer, last: Int) -> None:
        """One instruction reads on past the last step. Weights of zero would not cancel a NaN that was left there."""
        layout = self.layout.values
        for panel in k.range(layout.count(self.layout.value_size)):
            for step in k.range(last + 1, round_up(last + 1, layout.step_multiple)):
                for lanes in k.whole_vectors(layout.width):
                    (panels + (panel * layout.bytes + step * layout.step_bytes)).cast("int32")[lanes] = 0

    def _store_value(self, k: Kernel, panels: Pointer, slot: Int, value: Pointer) -> None:
        """A value is one step of its panels, or in bfloat16 half of one."""
        layout, width = self.layout.values, self.layout.values.width
        for lanes in k.vectors(self.layout.value_size):
            step = panels + (lanes.start // width * layout.bytes + slot // layout.per_step * layout.step_bytes)
            place, bits = Lanes(lanes.start % width), narrowed(value[lanes], layout.dtype)
            if layout.per_step == 1:
                step.cast(layout.dtype)[place] = bits
            else:
                # The last token's partner is read too, with weight zero, so it must not stay from before a rewind.
                pairs, bits = step.cast("int32"), cast(Int, bits).resized(I32)
                pairs[place] = (slot % 2).equals(0).select(bits, pairs[place] & 0xFFFF | bits << 16)


def _store_codes(k: Kernel, layout: Int8Layout, page: Pointer, slot: Int, key: Pointer, value: Pointer) -> None:
    """Any byte is a finite code, so padding and what a rewind left behind need no clearing: they meet zeros."""
    keys, values = layout.keys, layout.values
    codes = k.scratch("byte", round_up(max(keys.depth, layout.value_size), k.lanes))
    quantise(k, codes, layout.key_scales(page) + slot, key, keys.depth)
    column = page + (slot // keys.width * keys.bytes + slot % keys.width)
    for channel in k.range(keys.depth):
        column[channel * keys.width] = codes[channel]
    quantise(k, codes, layout.value_scales(page) + slot, value, layout.value_size)
    for lanes in map(Lanes, k.range(0, layout.value_size, k.lanes)):
        row = page + (layout.key_bytes + lanes.start // values.width * values.bytes + slot * values.width)
        row[Lanes(lanes.start % values.width)] = codes[lanes]
