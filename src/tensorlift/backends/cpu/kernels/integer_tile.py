"""The register tile for quantised panels: exact integer sums within a group, and float32 sums across groups."""

from dataclasses import dataclass
from typing import NamedTuple

from tensorlift.backends.cpu.builder import CACHE_LINE, Kernel
from tensorlift.backends.cpu.kernels.maths import widened
from tensorlift.backends.cpu.kernels.quantise import quantise_row
from tensorlift.backends.cpu.kernels.tile import Prefetch
from tensorlift.backends.cpu.values import Int, Lanes, Pointer
from tensorlift.weights.quantised import GROUP, QuantisedPanels

# A tile's rows take turns group by group, so that one pointer reaches them all.
_ROW_GROUP_BYTES = GROUP + 8


class _RowGroup(NamedTuple):
    codes: Pointer
    scale: Pointer
    correction: Pointer  # −zero · Σ codes, which makes up for the weights' codes being unsigned


@dataclass(frozen=True)
class IntegerTile:
    """out [height, panel width] = rows [height, depth] · panel, for up to `most_rows` rows."""

    panels: QuantisedPanels
    most_rows: int
    out_stride: int

    @property
    def rows_bytes(self) -> int:
        return self.panels.groups * self.most_rows * _ROW_GROUP_BYTES

    def _row_group(self, rows: Pointer, row: Int | int, group: Int) -> _RowGroup:
        start = rows + (group * self.most_rows + row) * _ROW_GROUP_BYTES
        return _RowGroup(start, (start + GROUP).cast("float32"), (start + (GROUP + 4)).cast("int32"))

    def stage(self, k: Kernel, rows: Pointer, row: Int, x: Pointer) -> None:
        """Makes x, which is padded to whole groups, one of a tile's rows."""

        def emit(k: Kernel, rows: Pointer, row: Int, x: Pointer, groups: Int) -> None:
            for group in k.range(groups):
                staged = self._row_group(rows, row, group)
                staged.scale[0], total = quantise_row(x + group * GROUP, staged.codes)
                staged.correction[0] = total * -self.panels.zero

        k.call(("quantise_row", self.panels.bits), emit, rows, row, x, self.panels.groups)

    def multiply(self, k: Kernel, height: Int, rows: Pointer, panel: Pointer, out: Pointer, prefetch: Prefetch) -> None:
        """A prefetch's pace is per group."""
        key = f"tile_{self.panels.dtype}", self.out_stride
        k.call(key, self._emit, height, self.panels.groups, rows, panel, out, *prefetch)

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
                totals = [out + row * self.out_stride for row in range(fixed_height)]
                for total in totals:
                    for start in range(0, self.panels.width, k.lanes):
                        total[Lanes(start)] = 0.0
                for group in k.range(groups):
                    staged = [self._row_group(rows, row, group) for row in range(fixed_height)]
                    weights = panel + group * self.panels.group_bytes
                    self._add_group(
                        k, totals, staged, weights, Prefetch(ahead + group * pace, pace // self.panels.bundles)
                    )

    def _add_group(
        self, k: Kernel, totals: list[Pointer], rows: list[_RowGroup], weights: Pointer, prefetch: Prefetch
    ) -> None:
        """The float32 totals stay in memory, which leaves the registers to the integer sums."""
        panels, vectors = self.panels, [Lanes(start) for start in range(0, self.panels.width, k.lanes)]
        sums = k.target.byte_sums(k, len(rows), len(vectors), panels.bits)
        for bundle in k.range(panels.bundles):
            for line in range(0, 4 * panels.width * panels.bundle_words, CACHE_LINE):
                (prefetch.start + (bundle * prefetch.pace + line)).prefetch()
            words = [(weights + panels.word_offset(bundle, n)).cast("int32") for n in range(panels.bundle_words)]
            codes = [panels.unbundled([word[lanes] for word in words]) for lanes in vectors]
            sums.add(codes, [row.codes.cast("int32") + bundle * panels.bundle_steps for row in rows])
        scales = [widened(weights.cast("bfloat16")[lanes], "bfloat16") for lanes in vectors]
        for total, row, row_sums in zip(totals, rows, sums.results([x.correction[0] for x in rows]), strict=True):
            row_scale = row.scale[0]
            for lanes, scale, exact in zip(vectors, scales, row_sums, strict=True):
                total[lanes] = exact.to_float().times_plus(scale * row_scale, total[lanes])
