"""The tile for coded panels of any format. It widens them to float32, in registers or once per piece.

A group's scale multiplies its sums, and not each of its weights, unless the format has offsets.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain

from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.coded_groups import CodedGroup
from tensorlift.backends.cpu.kernels.tile import FloatTile, Prefetcher, Tile, TileCall, each_height
from tensorlift.backends.cpu.matrix import Matrix
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.targets.units import Decoded, Sums
from tensorlift.backends.cpu.values import CACHE_LINE, Float, Int, Lanes, Pointer
from tensorlift.weights.coded_panels import CodedPanels
from tensorlift.weights.packing import Panels


class _SideBySide:
    """A group of each of several pieces. Its weights are `scales` times those that `bundles` gives."""

    def __init__(
        self, k: Kernel, panels: CodedPanels, pieces: list[Pointer], number: Int, prefetchers: list[Prefetcher]
    ) -> None:
        self._k, self._panels, self._prefetchers = k, panels, prefetchers
        self._groups = [CodedGroup(k, panels, piece + number * panels.group_bytes) for piece in pieces]

    def scales(self) -> list[Float]:
        return [x for group in self._groups for x in group.outer_scales()]

    def bundles(self) -> Iterator[tuple[Int, Iterator[list[Float]]]]:
        """A loop that gives the first column of each bundle, and its columns' vectors."""
        panels, terms = self._panels, [group.inner_terms() for group in self._groups]
        self._keep_pace(panels.group_bytes - panels.group_steps * panels.step_bytes)
        for bundle in self._k.range(0, panels.group_steps, panels.bundle_steps):
            self._keep_pace(panels.bundle_steps * panels.step_bytes)
            weights = [group.weights(*own, bundle) for group, own in zip(self._groups, terms, strict=True)]
            yield 4 * bundle, (list(chain(*x)) for x in zip(*weights, strict=True))

    def add_products(self, sums: Sums, left: Matrix) -> None:
        count = 4 * self._panels.bundle_steps
        for column, weights in self.bundles():
            sums.add(left.starting_at(0, column), Decoded(count, lambda _: weights), count)  # noqa: B023

    def _keep_pace(self, read_bytes: int) -> None:
        for prefetcher in self._prefetchers:
            prefetcher.keep_pace(read_bytes)


class WideningTile(Tile):
    """A step is a column. Rows are not rounded. An unpacked group has a row of float32 for each, and one of scales."""

    panels: CodedPanels

    def __init__(self, target: Target, panels: CodedPanels) -> None:
        padded = Panels("float32", panels.width, panels.groups * panels.group_depth)
        self._floats = floats = FloatTile(target, padded, slice_multiple=panels.group_depth)
        self.unit, self.panels, self.product_type = floats.unit, panels, padded.dtype
        self.steps, self.slice_steps, self.row_bytes = floats.steps, floats.slice_steps, floats.row_bytes
        slice_groups = self.slice_steps // panels.group_depth
        self.piece_bytes = slice_groups * panels.group_bytes
        self.unpacked_bytes = slice_groups * 4 * panels.width * (panels.group_depth + 1)
        self.takes_pairs = not panels.format.has_row_scales

    def _key(self, name: str) -> tuple[object, ...]:
        return f"{name}_{self.panels.dtype}", self.panels.format, self.panels.group_depth, self.piece_bytes

    def stage(self, k: Kernel, staged: Matrix, row: Int, x: Pointer) -> None:
        """x is padded to whole groups."""
        self._floats.stage(k, staged, row, x.__getitem__)

    def _unpacked_rows(self, piece: Pointer, number: Int) -> Matrix:
        return Matrix(piece.cast("float32"), self.panels.width).starting_at(number * (self.panels.group_depth + 1))

    def unpack(self, k: Kernel, unpacked: Pointer, piece: Pointer, steps: Int, ahead: Pointer, pace: Int) -> None:
        k.call(self._key("unpack"), self._emit_unpack, unpacked, piece, steps, ahead, pace)

    def _emit_unpack(self, k: Kernel, unpacked: Pointer, piece: Pointer, steps: Int, ahead: Pointer, pace: Int) -> None:
        panels, prefetcher = self.panels, Prefetcher(k, ahead, pace)

        def write(row: Pointer, vectors: list[Float]) -> None:
            for lanes, vector in zip(k.whole_vectors(panels.width), vectors, strict=True):
                row[lanes] = vector

        for number in k.range(steps // panels.group_depth):
            group, rows = _SideBySide(k, panels, [piece], number, [prefetcher]), self._unpacked_rows(unpacked, number)
            write(rows.row(panels.group_depth), group.scales())
            for column, weights in group.bundles():
                for offset, vectors in enumerate(weights):
                    write(rows.row(column + offset), vectors)

    def multiply(self, k: Kernel, call: TileCall, is_unpacked: bool) -> None:
        k.call(self._key("tile" + "_unpacked" * is_unpacked), partial(self._emit, is_unpacked), *call)

    def _emit(self, is_unpacked: bool, k: Kernel, *arguments: Pointer | Int) -> None:
        call, panels, depth = TileCall._make(arguments), self.panels, self.panels.group_depth
        call.clear_unless_resumed(k, panels.width)
        for height in each_height(k, self.unit, call.height):
            prefetcher = self.prefetcher(k, call, streams=not is_unpacked)
            for number in k.range(call.steps // depth):
                sums = self.unit.sums(k, height)
                left = Matrix(call.rows.cast("float32") + number * depth, self.row_bytes // 4)
                if is_unpacked:
                    rows = self._unpacked_rows(call.piece, number)
                    for _, steps in sums.adding(left, rows, depth, unroll=2):
                        prefetcher.keep_pace(steps * panels.step_bytes // 4)
                    scales = [rows.row(depth)[lanes] for lanes in k.whole_vectors(panels.width)]
                else:
                    group = _SideBySide(k, panels, [call.piece], number, [prefetcher])
                    group.add_products(sums, left)
                    scales = group.scales()
                out = call.sums._replace(base=call.out.opaque())
                for row, lanes, total in sums.results():
                    out.row(row)[lanes] = total.fma(scales[lanes.start // k.lanes], out.row(row)[lanes])

    def multiply_pair(
        self, k: Kernel, row: Matrix, panel: Pointer, steps: Int, first: Pointer, second: Pointer
    ) -> None:
        key = *self._key("pair"), self.panels.bytes
        k.call(key, self._emit_pair, row.base, row.stride, panel, steps, first, second)

    def _emit_pair(
        self, k: Kernel, row: Pointer, stride: Int, panel: Pointer, steps: Int, first: Pointer, second: Pointer
    ) -> None:
        panels, size, depth = self.panels, self.panels.bytes, self.panels.group_depth
        places = [(out, lanes) for out in (first, second) for lanes in k.whole_vectors(panels.width)]
        for out, lanes in places:
            out[lanes] = 0.0
        for part in k.range(steps.ceil_div(self.slice_steps)):
            start, left = part * self.piece_bytes, Matrix((row + part * stride).cast("float32"), 0)
            # The two streams share the usual distance. The second one runs on into the next pair's first panel.
            pieces, ahead = [panel + start, panel + (start + size)], k.target.stream_ahead_bytes // 2
            prefetchers = [Prefetcher(k, piece + ahead, CACHE_LINE, level=1) for piece in pieces]
            with k.when(start + self.piece_bytes >= size):  # Nothing leads up to that pair's second panel.
                (panel + 3 * size).prefetch_all(min(ahead, self.piece_bytes))
            for number in k.range((steps - part * self.slice_steps).min(self.slice_steps) // depth):
                sums = self.unit.sums(k, 1, 2 * panels.width)
                group = _SideBySide(k, panels, pieces, number, prefetchers)
                group.add_products(sums, left.starting_at(0, number * depth))
                for (out, lanes), (*_, total), scale in zip(places, sums.results(), group.scales(), strict=True):
                    out[lanes] = total.fma(scale, out[lanes])


def widen_row(k: Kernel, panels: CodedPanels, y: Pointer, panel: Pointer, output: Int) -> None:
    """One output's weights, in the order of its codes and padded to whole groups."""
    lanes, lane, vector = Lanes(output // k.lanes * k.lanes), output % k.lanes, k.stack("float32", k.lanes)
    for number in k.range(panels.groups):
        group = CodedGroup(k, panels, panel + number * panels.group_bytes, [lanes])
        scales, offsets = group.floats("scales"), group.floats("offsets") if panels.format.has_offsets else []
        if panels.format.has_row_scales:
            row_scales = (panel + panels.row_scales_offset).cast("float32")[lanes]
            scales, offsets = ([x * row_scales for x in terms] for terms in (scales, offsets))
        for bundle in k.range(0, panels.group_steps, panels.bundle_steps):
            for offset, (weights,) in enumerate(group.weights(scales, offsets, bundle)):
                vector[Lanes(0)] = weights
                y[number * panels.group_depth + 4 * bundle + offset] = vector[lane]
