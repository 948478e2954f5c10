"""The tile for coded panels whose levels are small integers.

A row is rounded to signed bytes x, with a scale s for each span of at most 32 columns. Published weights are not
rotated, so an outlier in a row costs its whole span precision. For each group, the product gains

    scale · Σ over spans of  s · multiplier · (level · x)   −   Σ over blocks of  offset · minimum · Σ s · x

A zero for each group is one more offset. A span's integer sums are exact, and are added up in runs. Where the unit's
sums have 16 bits, a run is as long as cannot overflow them, and 8-bit levels take one run for each of their halves.
"""

import math
import operator
from collections.abc import Callable, Iterator
from functools import cache, partial, reduce
from itertools import chain, product
from typing import Any, NamedTuple

from tensorlift.arithmetic import ceil_div, round_up
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.coded_groups import CodedGroup, IntegerLevels, times
from tensorlift.backends.cpu.kernels.integer_rows import rounded, start_word
from tensorlift.backends.cpu.kernels.rotation import LEAST_ABSMAX, fold
from tensorlift.backends.cpu.kernels.tile import Prefetcher, Tile, TileCall, each_height
from tensorlift.backends.cpu.matrix import Matrix, odd_lines
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.targets.units import Decoded, IntegerSums, ShortSums, in_both_halves
from tensorlift.backends.cpu.values import I8, I16, Float, Index, Int, Lanes, Pointer, Variable
from tensorlift.weights.coded_panels import CodedPanels
from tensorlift.weights.quantised import EACH_BYTE

_MOST_SPAN_STEPS = 8

# A vector of a tile: its row, and its number within the row.
Place = tuple[int, int]


class _StagedGroup(NamedTuple):
    codes: Pointer
    scales: Pointer  # of each span
    starts: Pointer  # −centre · Σ x for each run, as a word of the unit's sums
    sums: Pointer  # Σ s · x for each block, if there are offsets


class _Weights(NamedTuple):
    """A group's terms, as the tile takes them. Each function gives the vectors of a panel's width."""

    scales: Callable[[], list[Float]]
    offsets: Callable[[int], list[Float]]  # what a block adds to each of its weights
    multipliers: Callable[[Index], list[Int]]  # of a block
    levels: Callable[[int, Index, int], list[Int]]  # of a half, for the step so far past the start of a bundle


class BlockTile(Tile):
    """Tile registers take 64 columns at a time, which is more than most formats' blocks, so this uses the vectors."""

    panels: CodedPanels

    def __init__(self, target: Target, panels: CodedPanels, levels: IntegerLevels) -> None:
        self.panels, self._levels, self.product_type = panels, levels, "int8" if levels.is_wide else "int4"
        self._halves = 2 if levels.is_wide and target.vector_unit("int8").adds_pairs else 1
        self.unit = target.block_unit("int4" if self._halves == 2 else self.product_type)
        # Two halves are 16 · (high − 8) + low.
        self._centre, reach = (8, 15) if self._halves == 2 else (levels.centre, levels.reach)
        self._block_steps = panels.group_steps // (panels.blocks or 1)
        self._run = self._span = math.gcd(self._block_steps, _MOST_SPAN_STEPS)
        if self.unit.short_steps:
            fitting = (2**15 - 1) // (2 * 127 * max(reach, 1))
            self._run = min(self._span, 1 << (fitting.bit_length() - 1))
        self._offsets = (panels.blocks or 1) if panels.format.has_offsets or panels.format.has_zeros else 0

        # An unpacked group has a word for each output in each of its rows: the terms of `_Weights`, in their order.
        self._first_levels = 1 + self._offsets + panels.blocks
        self._unpacked_group_bytes = 4 * panels.width * (self._first_levels + self._halves * panels.group_steps)
        self._spans = panels.group_steps // self._span
        self._starts = panels.group_steps // self._run if self._centre else 0
        self._staged_group_bytes = round_up(panels.group_depth + 4 * (self._spans + self._starts + self._offsets), 8)

        most_groups = max(1, self.unit.piece_bytes // self._unpacked_group_bytes)
        self._slice_groups = ceil_div(panels.groups, ceil_div(panels.groups, most_groups))
        self.steps, self.slice_steps = panels.groups * panels.group_steps, self._slice_groups * panels.group_steps
        self.piece_bytes = self._slice_groups * panels.group_bytes
        self.row_bytes = odd_lines(self._slice_groups * self._staged_group_bytes)
        self.unpacked_bytes = self._slice_groups * self._unpacked_group_bytes

    def _key(self, name: str) -> tuple[object, ...]:
        return f"{name}_{self.panels.dtype}", self.panels.format, self.panels.group_depth, self._slice_groups

    def _staged_group(self, row: Pointer, number: Index) -> _StagedGroup:
        codes = row + number * self._staged_group_bytes
        scales = (codes + self.panels.group_depth).cast("float32")
        starts = scales + self._spans
        return _StagedGroup(codes, scales, starts.cast("int32"), starts + self._starts)

    def stage(self, k: Kernel, staged: Matrix, row: Int, x: Pointer) -> None:
        """x is padded to whole groups."""
        k.call(self._key("quantise_row"), self._emit_stage, staged.at(0, row), staged.stride, x, self.panels.groups)

    def _emit_stage(self, k: Kernel, first: Pointer, stride: Int, x: Pointer, groups: Int) -> None:
        for number in k.range(groups):
            row, place = first + number // self._slice_groups * stride, number % self._slice_groups
            staged = self._staged_group(row, place)
            for block in range(self._offsets):
                staged.sums[block] = 0.0
            for span in k.range(self._spans):
                self._quantise(k, staged, span, x + number * self.panels.group_depth)

    def _quantise(self, k: Kernel, staged: _StagedGroup, span: Int, group: Pointer) -> None:
        """Sizes are compared by their bits, so a NaN in the span makes its scale NaN."""
        first = span * self._span
        places = [Lanes(4 * first + offset) for offset in range(0, 4 * self._span, k.lanes)]
        absmax = fold(Int.max, [abs(group[lanes]).bits() for lanes in places]).as_float().max(LEAST_ABSMAX)
        scale = absmax * (1 / 127)
        staged.scales[span], inverse = scale * self._levels.unit, 1.0 / scale
        codes, per_run = [rounded(group[lanes], inverse) for lanes in places], 4 * self._run // k.lanes
        for lanes, vector in zip(places, codes, strict=True):
            staged.codes[lanes] = vector.resized(I8)
        for run in range(len(codes) // per_run if self._centre else 0):
            lane_sums = reduce(operator.add, codes[run * per_run :][:per_run])
            staged.starts[first // self._run + run] = start_word(lane_sums * -self._centre, self.unit)
        if self._offsets:
            staged.sums[first // self._block_steps] += fold(operator.add, codes).to_float() * scale

    def _stored(self, k: Kernel, piece: Pointer, number: Int) -> _Weights:
        panels, form = self.panels, self.panels.format
        group = CodedGroup(k, panels, piece + number * panels.group_bytes)

        def offsets(block: int) -> list[Float]:
            terms = [group.floats("offsets")] if form.has_offsets else []
            if form.has_zeros:
                terms.append(times(group.floats("scales"), [x - self._levels.centre for x in group.zeros()]))
            whole = [-reduce(operator.add, parts) for parts in zip(*terms, strict=True)]
            return times(whole, group.minima(block)) if panels.blocks else whole

        def multipliers(block: Index) -> list[Int]:
            return [in_both_halves(x) if self.unit.short_steps else x for x in group.multipliers(block)]

        def levels(half: int, bundle: Index, step: int) -> list[Int]:
            whole = group.level_bytes(self._levels, bundle, step)
            return whole if self._halves == 1 else [(x >> 4 * half) & (0xF * EACH_BYTE) for x in whole]

        return _Weights(partial(group.floats, "scales"), offsets, multipliers, levels)

    def _unpacked_rows(self, piece: Pointer, number: Int) -> Matrix:
        return Matrix((piece + number * self._unpacked_group_bytes).cast("int32"), self.panels.width)

    def _unpacked(self, k: Kernel, piece: Pointer, number: Int) -> _Weights:
        rows, first_block = self._unpacked_rows(piece, number), 1 + self._offsets

        def read(row: Index, dtype: str = "int32") -> list[Any]:
            return [rows.row(row).cast(dtype)[lanes] for lanes in k.whole_vectors(self.panels.width)]

        return _Weights(
            scales=lambda: read(0, "float32"),
            offsets=lambda block: read(1 + block, "float32"),
            multipliers=lambda block: read(first_block + block),
            levels=lambda half, bundle, step: read(self._levels_row(half, bundle + step)),
        )

    def _levels_row(self, half: int, step: Index) -> Index:
        return step + (self._first_levels + half * self.panels.group_steps)

    def unpack(self, k: Kernel, unpacked: Pointer, piece: Pointer, steps: Int, ahead: Pointer, pace: Int) -> None:
        k.call(self._key("unpack"), self._emit_unpack, unpacked, piece, steps, ahead, pace)

    def _emit_unpack(self, k: Kernel, unpacked: Pointer, piece: Pointer, steps: Int, ahead: Pointer, pace: Int) -> None:
        panels, prefetcher = self.panels, Prefetcher(k, ahead, pace)
        turn = math.gcd(panels.group_steps, _MOST_SPAN_STEPS)

        def write(row: Pointer, vectors: Any) -> None:
            for lanes, vector in zip(k.whole_vectors(panels.width), vectors, strict=True):
                row[lanes] = vector

        for number in k.range(steps // panels.group_steps):
            weights, rows = self._stored(k, piece, number), self._unpacked_rows(unpacked, number)
            offsets = map(weights.offsets, range(self._offsets))
            terms = chain([weights.scales()], offsets, map(weights.multipliers, range(panels.blocks)))
            for row, vectors in enumerate(terms):
                write(rows.row(row), vectors)
            for first in self._turns(k, turn, prefetcher):
                for step, half in product(range(turn), range(self._halves)):
                    write(rows.row(self._levels_row(half, first + step)), weights.levels(half, first, step))

    def _turns(self, k: Kernel, steps: int, prefetcher: Prefetcher) -> Iterator[Index]:
        """A loop over a group, so many steps at a time, that asks for coming weights at the pace of the stored ones."""
        panels = self.panels
        if steps == panels.group_steps:
            prefetcher.keep_pace(panels.group_bytes)
            yield 0
            return
        prefetcher.keep_pace(panels.group_bytes - panels.group_steps * panels.step_bytes)
        for first in k.range(0, panels.group_steps, steps):
            prefetcher.keep_pace(steps * panels.step_bytes)
            yield first

    def multiply(self, k: Kernel, call: TileCall, is_unpacked: bool) -> None:
        k.call(self._key("tile" + "_unpacked" * is_unpacked), partial(self._emit, is_unpacked), *call)

    def _emit(self, is_unpacked: bool, k: Kernel, *arguments: Pointer | Int) -> None:
        call = TileCall._make(arguments)
        call.clear_unless_resumed(k, self.panels.width)
        for height in each_height(k, self.unit, call.height):
            # Rows that are too few to unpack for read the weights in order, even if they fill a tile.
            prefetcher = self.prefetcher(k, call, streams=not is_unpacked, lead_bytes=self.panels.plane_distance)
            # A group of several spans has totals of its own, which are used more often.
            out = _Totals(k, call.sums, height, self.panels.width, self._has_room(k, height, 1 + (self._spans > 1)))
            for number in k.range(call.steps // self.panels.group_steps):
                weights = (self._unpacked if is_unpacked else self._stored)(k, call.piece, number)
                rows = [self._staged_group(call.rows + row * self.row_bytes, number) for row in range(height)]
                self._rescale(out, weights, rows, self._group_sums(k, weights, rows, prefetcher))
            out.store()

    def _has_room(self, k: Kernel, height: int, tiles: int) -> bool:
        """Whether so many tiles of totals fit in registers, beside the sums of a span's runs."""
        tiles += self._halves > 1 or self._run < self._span
        return tiles * height * self.panels.width // k.lanes <= self.unit.spare_registers

    def _group_sums(
        self, k: Kernel, weights: _Weights, rows: list[_StagedGroup], prefetcher: Prefetcher
    ) -> Iterator[tuple[Place, Float]]:
        """Σ s · multiplier · (level · x). The loop is emitted at once, and each result only when it is taken."""
        width, turn = self.panels.width, max(self._span, self.panels.bundle_steps)
        if self._spans == 1:
            (first,) = self._turns(k, turn, prefetcher)
            return ((place, x * scale) for place, x, scale in self._span_sums(k, weights, rows, first, 0))
        memory = Matrix(k.stack("float32", len(rows) * width), width)
        totals = _Totals(k, memory, len(rows), width, self._has_room(k, len(rows), 1), first=k.vector(0.0))
        for first in self._turns(k, turn, prefetcher):
            for offset in range(0, turn, self._span):
                sums = self._span_sums(k, weights, rows, first, offset)
                totals.reopen()
                for place, x, scale in sums:
                    totals[place] = x.fma(scale, totals[place])
        totals.reopen()
        return ((place, totals[place]) for place in totals.places)

    def _span_sums(
        self, k: Kernel, weights: _Weights, rows: list[_StagedGroup], turn: Index, offset: int
    ) -> Iterator[tuple[Place, Float, Float]]:
        """Of the span that starts `offset` steps into a turn, each with its row's scale."""
        *others, last = product(range(offset, offset + self._span, self._run), range(self._halves))
        earlier = [dict(self._run_sums(k, weights, rows, turn, *run)) for run in others]
        scale = cache(lambda row: rows[row].scales[(turn + offset) // self._span])
        sums = self._run_sums(k, weights, rows, turn, *last)
        return ((place, sum((x[place] for x in earlier), total).to_float(), scale(place[0])) for place, total in sums)

    def _run_sums(
        self, k: Kernel, weights: _Weights, rows: list[_StagedGroup], turn: Index, offset: int, half: int
    ) -> Iterator[tuple[Place, Int]]:
        sums, first, run = self.unit.sums(k, len(rows)), turn + offset, self._run
        assert isinstance(sums, IntegerSums)
        if self._centre and half == self._halves - 1:
            sums.start_from([row.starts[first // run] for row in rows])
        # LLVM would keep the rows' words from one half for the next, and spill them.
        codes = rows[0].codes.opaque() if half and len(rows) > 1 else rows[0].codes
        left = Matrix(codes.cast("int32") + first, self.row_bytes // 4)
        right = Decoded(run, lambda _: (weights.levels(half, turn, offset + step) for step in range(run)))
        sums.add(left, right, run)
        multipliers = weights.multipliers(first // self._block_steps) if self.panels.blocks else []
        if isinstance(sums, ShortSums):
            ones = [k.lane_numbers() * 0 + 0x00010001] * (self.panels.width // k.lanes)
            results = sums.results_times_pairs([x.split(I16) << 4 * half for x in multipliers or ones])
        else:
            results = sums.multiplied_results(multipliers) if multipliers else sums.results()
        return (((row, lanes.start // k.lanes), total) for row, lanes, total in results)  # type: ignore[misc]

    def _rescale(
        self, out: "_Totals", weights: _Weights, rows: list[_StagedGroup], sums: Iterator[tuple[Place, Float]]
    ) -> None:
        out.reopen()
        scales = weights.scales()
        results = ((place, total.fma(scales[place[1]], out[place])) for place, total in sums)
        if self._offsets:
            held = dict(results)
            for block in range(self._offsets):
                offsets, row_sums = weights.offsets(block), [row.sums[block] for row in rows]
                held = {(row, n): offsets[n].fma(row_sums[row], total) for (row, n), total in held.items()}
            results = (item for item in held.items())
        for place, total in results:
            out[place] = total


class _Totals:
    """A tile's vectors that outlast a run. They start as `first`, or as they lie in memory."""

    def __init__(
        self, k: Kernel, memory: Matrix, height: int, width: int, in_registers: bool, first: Float | None = None
    ) -> None:
        self._k, self._home, self._memory = k, memory, memory
        self.places: list[Place] = list(product(range(height), range(width // k.lanes)))
        self._registers: dict[Place, Variable[Any]] = {}
        if in_registers:
            self._registers = {place: Variable(self[place] if first is None else first) for place in self.places}
        elif first is not None:
            for place in self.places:
                self[place] = first

    def __getitem__(self, place: Place) -> Any:
        return self._registers[place].value if self._registers else self._pointer(place)[Lanes(0)]

    def __setitem__(self, place: Place, value: Any) -> None:
        if self._registers:
            self._registers[place].value = value
        else:
            self._pointer(place)[Lanes(0)] = value

    def _pointer(self, place: Place) -> Pointer:
        return self._memory.at(place[0], place[1] * self._k.lanes)

    def reopen(self) -> None:
        """Before each round of accesses, so that LLVM does not carry the memory's contents in registers."""
        if not self._registers:
            self._memory = self._home._replace(base=self._home.base.opaque())

    def store(self) -> None:
        for place, register in self._registers.items():
            self._pointer(place)[Lanes(0)] = register.value
