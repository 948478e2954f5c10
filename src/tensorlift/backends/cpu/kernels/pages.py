"""The cache of keys and values.

A page holds PAGE_TOKENS positions, with keys and values both as panels, so that both of attention's products are
register tiles.
"""

from dataclasses import dataclass

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.image import PAGE_TOKENS
from tensorlift.backends.cpu.kernels.maths import narrowed
from tensorlift.backends.cpu.kernels.rows import Runs
from tensorlift.backends.cpu.kernels.spans import Span, spans
from tensorlift.backends.cpu.values import Int, Pointer
from tensorlift.weights.packing import FloatType, Panels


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


def head_in_page(layout: PageLayout, span: Span, pool: Int, offset: Int, page: Int, head: Int) -> Pointer:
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
                    head_in_page(layout, span, pool, offset, position // PAGE_TOKENS, head),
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
