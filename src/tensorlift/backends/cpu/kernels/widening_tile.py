"""The tile for coded panels of any format. It widens them to float32, in registers or once per piece."""

from collections.abc import Iterator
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


class WideningTile(Tile):
    """A step is a column. Rows are not rounded, and an unpacked piece is one of float32 panels."""

    panels: CodedPanels

    def __init__(self, target: Target, panels: CodedPanels) -> None:
        padded = Panels("float32", panels.width, panels.groups * panels.group_depth)
        self._floats = floats = FloatTile(target, padded, slice_multiple=panels.group_depth)
        self.unit, self.panels, self.product_type = floats.unit, panels, padded.dtype
        self.steps, self.slice_steps, self.row_bytes = floats.steps, floats.slice_steps, floats.row_bytes
        self.piece_bytes = self.slice_steps // panels.group_depth * panels.group_bytes
        self.unpacked_bytes = floats.piece_bytes
        self.takes_pairs = not panels.format.has_row_scales

    def _key(self, name: str) -> tuple[object, ...]:
        return f"{name}_{self.panels.dtype}", self.panels.format, self.panels.group_depth, self.row_bytes

    def stage(self, k: Kernel, staged: Matrix, row: Int, x: Pointer) -> None:
        """x is padded to whole groups."""
        self._floats.stage(k, staged, row, x.__getitem__)

    def _bundles(
        self, k: Kernel, pieces: list[Pointer], steps: Int, prefetchers: list[Prefetcher]
    ) -> Iterator[tuple[Int, Iterator[list[Float]]]]:
        """A loop over the pieces' bundles. Gives the first column of each, and its columns' weights side by side."""
        panels = self.panels
        for number in k.range(steps // panels.group_depth):
            groups = [CodedGroup(k, panels, piece + number * panels.group_bytes) for piece in pieces]
            terms = [(x.floats("scales"), x.floats("offsets") if panels.format.has_offsets else []) for x in groups]
            for prefetcher in prefetchers:
                prefetcher.keep_pace(panels.group_bytes - panels.group_steps * panels.step_bytes)
            for bundle in k.range(0, panels.group_steps, panels.bundle_steps):
                for prefetcher in prefetchers:
                    prefetcher.keep_pace(panels.bundle_steps * panels.step_bytes)
                weights = [group.weights(*own, bundle) for group, own in zip(groups, terms, strict=True)]
                yield number * panels.group_depth + 4 * bundle, (list(chain(*x)) for x in zip(*weights, strict=True))

    def _add(self, sums: Sums, left: Matrix, pieces: list[Pointer], steps: Int, prefetchers: list[Prefetcher]) -> None:
        assert isinstance(sums.k, Kernel)
        count = 4 * self.panels.bundle_steps
        for column, weights in self._bundles(sums.k, pieces, steps, prefetchers):
            sums.add(left.starting_at(0, column), Decoded(count, lambda _: weights), count)  # noqa: B023

    def unpack(self, k: Kernel, unpacked: Pointer, piece: Pointer, steps: Int, ahead: Pointer, pace: Int) -> None:
        k.call(self._key("unpack"), self._emit_unpack, unpacked, piece, steps, ahead, pace)

    def _emit_unpack(self, k: Kernel, unpacked: Pointer, piece: Pointer, steps: Int, ahead: Pointer, pace: Int) -> None:
        floats = Matrix(unpacked.cast("float32"), self.panels.width)
        for column, weights in self._bundles(k, [piece], steps, [Prefetcher(k, ahead, pace)]):
            for offset, vectors in enumerate(weights):
                for lanes, vector in zip(k.whole_vectors(self.panels.width), vectors, strict=True):
                    floats.row(column + offset)[lanes] = vector

    def multiply(self, k: Kernel, call: TileCall, is_unpacked: bool) -> None:
        if is_unpacked:
            pace = (call.fetch_pace * self.piece_bytes).ceil_div(self.unpacked_bytes)
            self._floats.multiply(k, call._replace(fetch_pace=pace), is_unpacked=True)
        else:
            k.call(self._key("tile"), self._emit, *call)

    def _emit(self, k: Kernel, *arguments: Pointer | Int) -> None:
        call = TileCall._make(arguments)
        for height in each_height(k, self.unit, call.height):
            sums = self.unit.sums(k, height)
            with k.when(call.resumes.differs(0)):
                sums.load(call.sums)
            left = Matrix(call.rows.cast("float32"), self.row_bytes // 4)
            self._add(sums, left, [call.piece], call.steps, [call.prefetcher(k, streams=height < self.unit.height)])
            sums.store(call.sums)

    def multiply_pair(
        self, k: Kernel, row: Matrix, panel: Pointer, steps: Int, first: Pointer, second: Pointer
    ) -> None:
        key = *self._key("pair"), self.panels.bytes
        k.call(key, self._emit_pair, row.base, row.stride, panel, steps, first, second)

    def _emit_pair(
        self, k: Kernel, row: Pointer, stride: Int, panel: Pointer, steps: Int, first: Pointer, second: Pointer
    ) -> None:
        width, size = self.panels.width, self.panels.bytes
        sums = self.unit.sums(k, 1, 2 * width)
        for number in k.range(steps.ceil_div(self.slice_steps)):
            start, left = number * self.piece_bytes, Matrix((row + number * stride).cast("float32"), 0)
            # The two streams share the usual distance. The second one runs on into the next pair's first panel.
            pieces, ahead = [panel + start, panel + (start + size)], k.target.stream_ahead_bytes // 2
            prefetchers = [Prefetcher(k, piece + ahead, CACHE_LINE, level=1) for piece in pieces]
            with k.when(start + self.piece_bytes >= size):  # Nothing leads up to that pair's second panel.
                (panel + 3 * size).prefetch_all(min(ahead, self.piece_bytes))
            self._add(sums, left, pieces, (steps - number * self.slice_steps).min(self.slice_steps), prefetchers)
        for _, lanes, total in sums.results():
            (first if lanes.start < width else second)[Lanes(lanes.start % width)] = total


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
