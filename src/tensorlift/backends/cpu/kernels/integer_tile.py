"""The register tile for quantised panels: exact integer sums within a group, and float32 sums across groups."""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.maths import ROUNDER, widened
from tensorlift.backends.cpu.kernels.quantise import rotate_row, round_row, row_scale
from tensorlift.backends.cpu.kernels.tile import NextPanel, stream
from tensorlift.backends.cpu.targets.sums import BIAS
from tensorlift.backends.cpu.values import Int, Lanes, Pointer
from tensorlift.weights.quantised import GROUP, QuantisedPanels

# A tile's rows take turns group by group, so that one pointer reaches them all.
_ROW_GROUP_BYTES = GROUP + 12


class _RowGroup(NamedTuple):
    codes: Pointer
    scale: Pointer
    unbias: Pointer  # −scale · the float that BIAS spells
    start: Pointer  # BIAS − zero · Σ codes, which makes up for the weights' codes being unsigned


def _codes(panels: QuantisedPanels, group: Pointer, bundle: Int) -> list[list[Int]]:
    """For each vector of outputs, its codes for each of the bundle's steps."""
    words = [(group + panels.word_offset(bundle, n)).cast("int32") for n in range(panels.bundle_words)]
    return [panels.unbundled([word[lanes] for word in words]) for lanes in group.k.whole_vectors(panels.width)]


def widen_codes(k: Kernel, panels: QuantisedPanels, panel: Pointer, wide: Pointer) -> None:
    """Rewrites a panel with a byte for each code. The codes keep their values, and so their zero."""
    layout, vectors = panels._replace(bits=8), k.whole_vectors(panels.width)
    for group in k.range(panels.groups):
        source, target = panel + group * panels.group_bytes, wide + group * layout.group_bytes
        for lanes in vectors:
            target.cast("bfloat16")[lanes] = source.cast("bfloat16")[lanes]
        for bundle in k.range(panels.bundles):
            for lanes, steps in zip(vectors, _codes(panels, source, bundle), strict=True):
                for step, codes in enumerate(steps):
                    (target + layout.word_offset(0, bundle * panels.bundle_steps + step)).cast("int32")[lanes] = codes


@dataclass(frozen=True)
class IntegerTile:
    """out [height, panel width] = rows [height, depth] · panel, for up to `most_rows` rows."""

    panels: QuantisedPanels
    most_rows: int
    out_stride: int

    @property
    def rows_bytes(self) -> int:
        return self.panels.groups * self.most_rows * _ROW_GROUP_BYTES

    @property
    def room_floats(self) -> int:
        return self.panels.groups * (GROUP + 2)

    def _row_group(self, rows: Pointer, row: Int | int, group: Int) -> _RowGroup:
        start = rows + (group * self.most_rows + row) * _ROW_GROUP_BYTES
        tail = (start + GROUP).cast("float32")
        return _RowGroup(start, tail, tail + 1, (tail + 2).cast("int32"))

    def stage(
        self, k: Kernel, rows: Pointer, row: Int, x: Pointer, factors: Pointer, coming: Pointer, room: Pointer
    ) -> None:
        """Makes x, which is padded to whole groups, one of a tile's rows, and fetches the row that comes next.

        `room` holds `room_floats`, and may start with x.
        """
        key = "quantise_row", self.panels.zero
        k.call(key, self._emit_stage, rows, row, x, factors, coming, room, self.panels.groups)

    def _emit_stage(
        self,
        k: Kernel,
        rows: Pointer,
        row: Int,
        x: Pointer,
        factors: Pointer,
        coming: Pointer,
        rotated: Pointer,
        groups: Int,
    ) -> None:
        """In one loop, a group's chain of dependent steps would be too long for the CPU to overlap with the next."""
        scales, inverses = rotated + groups * GROUP, rotated + groups * (GROUP + 1)
        for group in k.range(groups):
            (coming + group * GROUP).prefetch_all(GROUP)
            scales[group] = rotate_row(rotated + group * GROUP, x + group * GROUP, factors + group * GROUP)
        for lanes in k.vectors(groups):
            scales[lanes] = scale = row_scale(scales[lanes])
            inverses[lanes] = 1.0 / scale
        for group in k.range(groups):
            staged, scale = self._row_group(rows, row, group), scales[group]
            total = round_row(staged.codes, rotated + group * GROUP, inverses[group])
            staged.scale[0], staged.unbias[0] = scale, scale * -ROUNDER
            staged.start[0] = total * -self.panels.zero + BIAS

    def multiply(self, k: Kernel, height: Int, rows: Pointer, panel: Pointer, out: Pointer, ahead: NextPanel) -> None:
        """A step of the next panel's fetching is a bundle."""
        key = f"tile_{self.panels.dtype}", self.panels.width, self.out_stride
        k.call(key, self._emit, height, self.panels.groups, rows, panel, out, *ahead)

    def _emit(
        self,
        k: Kernel,
        height: Int,
        groups: Int,
        rows: Pointer,
        panel: Pointer,
        out: Pointer,
        ahead: Pointer,
        pace: Int,
    ) -> None:
        for fixed_height in range(1, self.most_rows + 1):
            with k.when(height.equals(fixed_height)):
                for row, start in product(range(fixed_height), range(0, self.panels.width, k.lanes)):
                    out[Lanes(row * self.out_stride + start)] = 0.0
                for group in k.range(groups):
                    staged = [self._row_group(rows, row, group) for row in range(fixed_height)]
                    share = NextPanel(ahead + group * self.panels.bundles * pace, pace)
                    self._add_group(k, out.opaque(), staged, panel + group * self.panels.group_bytes, share)

    def _add_group(self, k: Kernel, out: Pointer, rows: list[_RowGroup], weights: Pointer, ahead: NextPanel) -> None:
        """The float32 totals stay in memory, which leaves the registers to the integer sums."""
        panels, vectors = self.panels, k.whole_vectors(self.panels.width)
        sums = k.target.byte_sums(k, [row.start for row in rows], len(vectors), panels.bits)
        streams, bundle_bytes = len(rows) < self.most_rows, 4 * panels.width * panels.bundle_words
        if streams:
            stream(weights, panels.word_offset(0, 0))
        for bundle in k.range(panels.bundles):
            if streams:
                stream(weights + panels.word_offset(bundle, 0), bundle_bytes)
            else:
                ahead.fetch(bundle, bundle_bytes)
            codes = _codes(panels, weights, bundle)
            sums.add(codes, [row.codes.cast("int32") + bundle * panels.bundle_steps for row in rows])
        scales = [widened(weights.cast("bfloat16")[lanes], "bfloat16") for lanes in vectors]
        for number, (row, row_sums) in enumerate(zip(rows, sums.results(), strict=True)):
            total, row_scale, unbias = out + number * self.out_stride, row.scale[0], row.unbias[0]
            for lanes, scale, biased in zip(vectors, scales, row_sums, strict=True):
                if k.target.has_fma:
                    scaled = biased.as_float().times_plus(row_scale, unbias)
                else:
                    scaled = (biased.as_float() - ROUNDER) * row_scale
                total[lanes] = scaled.times_plus(scale, total[lanes])
