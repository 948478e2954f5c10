"""A few staged rows times a piece of a panel, on the target's matrix unit.

The depth is cut into slices, so that one slice of a panel, a piece, stays in the cache while a block's rows pass it.
Slices are the same for any number of rows, and so are the sums.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import partial
from operator import add
from typing import NamedTuple

from tensorlift.arithmetic import ceil_div, round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.formulas import Row
from tensorlift.backends.cpu.kernels.maths import narrowed, widened
from tensorlift.backends.cpu.matrix import Matrix, odd_lines
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.targets.units import Decoded, MatrixUnit, Streamed
from tensorlift.backends.cpu.values import CACHE_LINE, SIZES, Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.weights.packing import AnyPanels, Panels

# From this many rows on, unpacking a piece once costs less than unpacking it in each tile.
MANY_ROWS = 16


class Prefetcher:
    """Asks for memory from `start` on: `pace` bytes of it for each cache line of weights that its kernel reads.

    The one `beside` it is kept in step.
    """

    def __init__(
        self, k: Kernel, start: Pointer, pace: Index, level: int = 2, beside: "Prefetcher | None" = None
    ) -> None:
        self._k, self._pace, self._level, self._beside = k, pace, level, beside
        self._next = Variable(start.address())

    def keep_pace(self, read_bytes: int) -> None:
        """Without a branch, across which LLVM would move a tile's sums out of their registers."""
        first, advance = self._next.value.as_pointer("byte"), read_bytes * self._pace // CACHE_LINE
        if isinstance(advance, int):
            first.prefetch_all(advance, self._level)
        else:
            for line in range(ceil_div(read_bytes, CACHE_LINE)):
                (first + line * self._pace).prefetch(self._level)
        self._next.value += advance
        if self._beside:
            self._beside.keep_pace(read_bytes)

    def keep_pace_in_a_loop(self, read_bytes: int) -> None:
        """For long steps, in which the above would ask for each line many times."""
        first = self._next.value
        self._next.value += read_bytes * self._pace // CACHE_LINE
        for address in self._k.range(first, self._next.value, CACHE_LINE):
            address.as_pointer("byte").prefetch(self._level)


class TileCall(NamedTuple):
    """out [height, width] = rows · piece over so many steps. If it `resumes` earlier slices, it adds to out."""

    height: Int
    steps: Int
    rows: Pointer
    piece: Pointer
    out: Pointer
    out_stride: Int
    resumes: Int
    fetch_start: Pointer
    fetch_pace: Int

    @property
    def sums(self) -> Matrix:
        return Matrix(self.out, self.out_stride)

    def clear_unless_resumed(self, k: Kernel, width: int) -> None:
        with k.when(self.resumes.equals(0)):
            for row in k.range(self.height):
                for lanes in k.whole_vectors(width):
                    self.sums.row(row)[lanes] = 0.0


class Tile(ABC):
    """How rows are staged for panels of one form, and multiplied by them.

    Staged rows are a matrix of bytes [slices, rows], each of whose elements is `row_bytes` long.
    """

    unit: MatrixUnit
    panels: AnyPanels
    product_type: str  # the weights' type whose greatest rate is this tile's limit
    steps: int  # of the whole depth
    slice_steps: int
    piece_bytes: int
    row_bytes: int
    # The size of a piece in the form that many rows multiply fastest, or 0 if it is stored so.
    unpacked_bytes: int
    fewest_unpacking: int = MANY_ROWS
    takes_pairs: bool = False

    @property
    def slices(self) -> int:
        return ceil_div(self.steps, self.slice_steps)

    def staged_bytes(self, rows: int) -> int:
        return (self.slices * rows + self.unit.rows - 1) * self.row_bytes

    def staged(self, memory: Pointer, rows: Index) -> Matrix:
        return Matrix(memory.cast("byte"), rows * self.row_bytes, self.row_bytes)

    def prefetcher(
        self, k: Kernel, call: TileCall, streams: bool, lead_bytes: int = 0, is_light: bool = False
    ) -> Prefetcher:
        """A tile with few rows is bound by memory, and `streams`: it asks for what it will itself read shortly.

        Some of its reads may be `lead_bytes` ahead of the others. One that `is_light` has little to do for each byte.
        Any other tile asks for its share of the next piece.
        """
        if streams:
            ahead = k.target.light_stream_ahead_bytes if is_light else k.target.stream_ahead_bytes
            return Prefetcher(k, call.piece + (ahead + lead_bytes), CACHE_LINE, level=1)
        size, next_rows = self.unit.height * self.row_bytes, None
        if self.unit.prefetches_rows:
            next_rows = Prefetcher(k, call.rows + size, ceil_div(CACHE_LINE * size, self.piece_bytes), level=1)
        return Prefetcher(k, call.fetch_start, call.fetch_pace, beside=next_rows)

    @abstractmethod
    def unpack(self, k: Kernel, unpacked: Pointer, piece: Pointer, steps: Int, ahead: Pointer, pace: Int) -> None: ...

    @abstractmethod
    def multiply(self, k: Kernel, call: TileCall, is_unpacked: bool) -> None: ...

    def multiply_pair(
        self, k: Kernel, row: Matrix, panel: Pointer, steps: Int, first: Pointer, second: Pointer
    ) -> None:
        """One row times a panel and the next one, over all slices, if the tile `takes_pairs`.

        Each sum waits for its last FMA, and one narrow panel has so few sums that they fall behind the memory.
        """
        raise NotImplementedError


def each_height(k: Kernel, unit: MatrixUnit, height: Int, most: int | None = None) -> Iterator[int]:
    """Emits a tile for each height up to `most`, and runs the one that holds this many rows."""
    for fixed in unit.heights:
        if fixed - unit.rows < (most or unit.height):
            with k.when(round_up(height, unit.rows).equals(fixed)):
                yield fixed
                k.leave_subroutine()


class FloatTile(Tile):
    """Where the unit takes float32, 16-bit weights are unpacked to that."""

    panels: Panels

    def __init__(self, target: Target, panels: Panels, streams_rows: bool = True, slice_multiple: int = 16) -> None:
        self._left = Streamed if streams_rows else Matrix
        self.unit, self.panels, self.steps = target.unit(panels.dtype), panels, panels.steps
        # The unit's steps in one of the panel's.
        self._spread = panels.per_step // self.unit.depth_per_step
        slices = ceil_div(4 * panels.width * panels.steps * self._spread, self.unit.piece_bytes)
        # A multiple of 16 ends with a whole vector and a whole instruction, on any unit.
        self.slice_steps = min(panels.steps, round_up(ceil_div(panels.steps, slices), slice_multiple))
        self.piece_bytes = self.slice_steps * panels.step_bytes
        self.row_bytes = odd_lines(4 * self.slice_steps * self._spread)
        is_native = self.unit.dtype == panels.dtype
        self.unpacked_bytes = 0 if is_native else 4 * panels.width * self.slice_steps * self._spread
        self.product_type, self.takes_pairs = panels.dtype, not is_native

    @property
    def _form(self) -> str:
        """Names its subroutines."""
        return self.panels.dtype

    def steps_for(self, depth: Int) -> Int:
        return round_up(depth.ceil_div(self.panels.per_step), self.unit.steps)

    def stage(self, k: Kernel, staged: Matrix, row: Int, values: Row, depth: Index | None = None) -> None:
        """Of the depth, only the first so many whole vectors may be wanted. Zeros pad them to whole instructions."""
        depth = self.panels.depth if depth is None else depth
        dtype, slice_depth = self.unit.dtype, self.slice_steps * self.panels.per_step

        def place(start: Index) -> Pointer:
            number, offset = (0, start) if self.slices == 1 else (start // slice_depth, start % slice_depth)
            return staged.at(number, row).cast(dtype) + offset

        vectors = map(Lanes, k.range(0, depth, k.lanes)) if isinstance(depth, Int) else k.vectors(depth)
        for lanes in vectors:
            place(lanes.start)[Lanes(0)] = narrowed(lanes.only(values(lanes), 0.0), dtype)
        if (instruction := 4 * self.unit.steps // SIZES[dtype]) > k.lanes:
            for start in k.range(round_up(depth, k.lanes), round_up(depth, instruction), k.lanes):
                place(start)[Lanes(0)] = 0

    def unpack(self, k: Kernel, unpacked: Pointer, piece: Pointer, steps: Int, ahead: Pointer, pace: Int) -> None:
        k.call((f"unpack_{self._form}",), self._emit_unpack, unpacked, piece, steps, ahead, pace)

    def _emit_unpack(self, k: Kernel, unpacked: Pointer, piece: Pointer, steps: Int, ahead: Pointer, pace: Int) -> None:
        floats = Matrix(unpacked.cast("float32"), self.panels.width)
        prefetcher = Prefetcher(k, ahead, pace)
        for step in k.range(steps):
            prefetcher.keep_pace(self.panels.step_bytes)
            for offset, vectors in enumerate(self._widened(piece, step)):
                for lanes, vector in zip(k.whole_vectors(self.panels.width), vectors, strict=True):
                    floats.row(step * self._spread + offset)[lanes] = vector

    def _widened(self, piece: Pointer, step: Index) -> list[list[Float]]:
        """One step of a 16-bit piece in float32: the vectors for each depth that the step holds."""
        weights, columns = piece + step * self.panels.step_bytes, piece.k.whole_vectors(self.panels.width)
        if self.panels.dtype == "float16":
            return [[widened(weights.cast("float16")[lanes], "float16") for lanes in columns]]
        pairs = [weights.cast("int32")[lanes] for lanes in columns]
        return [[(x << 16).as_float() for x in pairs], [(x & -65536).as_float() for x in pairs]]

    def multiply_pair(
        self, k: Kernel, row: Matrix, panel: Pointer, steps: Int, first: Pointer, second: Pointer
    ) -> None:
        key = f"pair_{self._form}", self.panels, self.row_bytes
        k.call(key, self._emit_pair, row.base, row.stride, panel, steps, first, second)

    def _emit_pair(
        self, k: Kernel, row: Pointer, stride: Int, panel: Pointer, steps: Int, first: Pointer, second: Pointer
    ) -> None:
        spread, size, width = self._spread, self.panels.bytes, self.panels.width
        sums = self.unit.sums(k, 1, 2 * width)

        def both(piece: Pointer, step: Index) -> list[list[Float]]:
            return list(map(add, self._widened(piece, step // spread), self._widened(piece + size, step // spread)))

        for start in k.range(0, steps, self.slice_steps):
            left = Matrix((row + start // self.slice_steps * stride).cast("float32"), 0)
            right = Decoded(spread, partial(both, panel + start * self.panels.step_bytes))
            for step, _ in sums.adding(left, right, (steps - start).min(self.slice_steps) * spread):
                self._prefetch_pair(k, panel, (start + step // spread) * self.panels.step_bytes)
        for _, lanes, total in sums.results():
            (first if lanes.start < width else second)[Lanes(lanes.start % width)] = total

    def _prefetch_pair(self, k: Kernel, panel: Pointer, offset: Int) -> None:
        """The two streams share the light distance. Past a panel's end comes its place in the next pair."""
        ahead, size = offset + k.target.light_stream_ahead_bytes // 2, self.panels.bytes
        for coming in panel, panel + size:
            (coming + (ahead < size).select(ahead, ahead + size)).prefetch_all(self.panels.step_bytes)

    def multiply(self, k: Kernel, call: TileCall, is_unpacked: bool) -> None:
        key = f"tile_{self._form}{'_unpacked' * is_unpacked}", self.row_bytes, self.piece_bytes, self._left
        k.call(key, partial(self._emit, is_unpacked), *call)

    def _emit(self, is_unpacked: bool, k: Kernel, *arguments: Pointer | Int) -> None:
        call, spread, step_bytes = TileCall._make(arguments), self._spread, self.panels.step_bytes
        left = self._left(call.rows.cast("float32"), self.row_bytes // 4)
        right: Matrix | Decoded = Matrix(call.piece.cast("float32"), self.panels.width)
        decodes = bool(self.unpacked_bytes) and not is_unpacked
        if decodes:
            right = Decoded(spread, lambda step: self._widened(call.piece, step // spread))
        for height in each_height(k, self.unit, call.height, self.fewest_unpacking - 1 if decodes else None):
            sums = self.unit.sums(k, height)
            with k.when(call.resumes.differs(0)):
                sums.load(call.sums)
            prefetcher = self.prefetcher(k, call, streams=height < self.unit.height and not is_unpacked)
            keep_pace = prefetcher.keep_pace_in_a_loop if self.unit.has_tile_registers else prefetcher.keep_pace
            for _, steps in sums.adding(left, right, call.steps * spread, unroll=spread):
                keep_pace(steps // spread * step_bytes)
            sums.store(call.sums)
