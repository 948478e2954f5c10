"""The cache of latent attention, whose values are the first columns of its keys. Only the keys are stored.

A key panel's lanes run across positions, and a value panel's across columns. So attention transposes each page into
its own memory before the second product, once for a whole block of queries.
"""

from dataclasses import dataclass
from typing import ClassVar

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.pages import PageLayout
from tensorlift.backends.cpu.shuffles import transposed
from tensorlift.backends.cpu.values import I16, I32, Int, Lanes, Pointer


@dataclass(frozen=True)
class LatentLayout(PageLayout):
    stores_values: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return f"latent_{self.dtype}"

    @property
    def panel_bytes(self) -> int:
        return self.key_bytes

    def value_panels(self, k: Kernel, head: Pointer, keys: Int) -> Pointer:
        panels = k.scratch("byte", self.values.count(self.value_size) * self.values.bytes)
        k.call(("values_of_keys", self.keys, self.values, self.value_size), self._transpose, panels, head, keys)
        return panels

    def _transpose(self, k: Kernel, panels: Pointer, head: Pointer, count: Int) -> None:
        """A square of lanes at a time. Zeros follow the first `count` positions, since a stale NaN would spread."""
        keys, values, per_step = self.keys, self.values, self.keys.per_step
        lane, instruction = "float16" if keys.dtype == "float16" else "int32", per_step * values.step_multiple
        for slot in k.range(0, count.ceil_div(instruction) * instruction, k.lanes):
            is_stored = k.lane_numbers() < (count - slot).resized(I32)
            source = (head + slot // keys.width * keys.bytes).cast(lane) + slot % keys.width
            for column in k.range(0, values.count(self.value_size) * values.width, per_step * k.lanes):
                steps = (column // per_step + n for n in range(k.lanes))
                # The columns that pad the last panel may be any, but must lie within the keys.
                if values.count(self.value_size) * values.width > per_step * keys.steps:
                    steps = (step.min(keys.steps - 1) for step in steps)
                rows = transposed([is_stored.select(source[Lanes(step * keys.width)], 0) for step in steps])
                target = panels + (column // values.width * values.bytes + slot // per_step * values.step_bytes)
                for number, vector in enumerate(_in_pairs(rows, k.lanes) if per_step == 2 else rows):
                    step, part = divmod(number, per_step)
                    target.cast(lane)[Lanes(step * values.width + column % values.width + part * k.lanes)] = vector


def _in_pairs(rows: list[Int], lanes: int) -> list[Int]:
    """From bfloat16 rows whose words hold two columns, to words that hold two rows: two vectors for each pair."""
    zips = [[half + n // 2 + n % 2 * 2 * lanes for n in range(2 * lanes)] for half in (0, lanes)]
    halves = [row.split(I16) for row in rows]
    return [halves[n].shuffled(order, halves[n + 1]).split(I32) for n in range(0, lanes, 2) for order in zips]
