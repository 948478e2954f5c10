"""The tile for quantised panels: exact integer sums within a group, and float32 sums across groups."""

from collections.abc import Iterator
from functools import cache, partial
from itertools import zip_longest

from tensorlift.arithmetic import ceil_div
from tensorlift.backends.cpu.builder import Kernel
from tensorlift.backends.cpu.kernels.integer_rows import RowGroup, quantise_group
from tensorlift.backends.cpu.kernels.maths import widened
from tensorlift.backends.cpu.kernels.tile import Prefetcher, Tile, TileCall, each_height
from tensorlift.backends.cpu.matrix import Matrix, odd_lines
from tensorlift.backends.cpu.targets import Target
from tensorlift.backends.cpu.targets.units import Decoded, IntegerSums, Streamed, in_both_halves
from tensorlift.backends.cpu.values import I16, I32, Float, Index, Int, Lanes, Pointer
from tensorlift.weights.quantised import BLOCK_STEPS, EACH_BYTE, QuantisedPanels

# Tile registers load only bytes. Below this many rows, the vector unit is done before narrow codes are unpacked.
_FEWEST_FOR_TILE_REGISTERS = 4


class IntegerTile(Tile):
    """Integer sums are exact, so every unit and every form of a piece gives the same bits."""

    panels: QuantisedPanels

    def __init__(self, target: Target, panels: QuantisedPanels) -> None:
        self.unit, self.panels, self.product_type = target.unit(panels.dtype), panels, panels.dtype
        self._vector_unit = target.vector_unit(panels.dtype)
        # Where sums are 16 bits wide, narrow codes are the faster ones, and keep their values.
        self._unpacked = panels._replace(is_unpacked=True) if self.unit.short_steps else panels._replace(bits=8)
        most_groups = max(1, self.unit.piece_bytes // (panels.width * panels.group_depth))
        self._slice_groups = ceil_div(panels.groups, ceil_div(panels.groups, most_groups))
        self.steps, self.slice_steps = panels.groups * panels.group_steps, self._slice_groups * panels.group_steps
        self.piece_bytes = self._slice_groups * panels.group_bytes
        self.row_bytes = odd_lines(self._slice_groups * RowGroup.bytes(panels))
        self.unpacked_bytes = 0 if panels.bits == 8 else self._slice_groups * self._unpacked.group_bytes
        if self.unit.has_tile_registers:
            self.fewest_unpacking = _FEWEST_FOR_TILE_REGISTERS

    def _key(self, name: str) -> tuple[str, int, int]:
        return f"{name}_{self.panels.dtype}", self.panels.blocks, self._slice_groups

    def stage(self, k: Kernel, staged: Matrix, row: Int, x: Pointer, factors: Pointer) -> None:
        """x is padded to whole groups."""
        first = staged.at(0, row)
        k.call(self._key("quantise_row"), self._emit_stage, first, staged.stride, x, factors, self.panels.groups)

    def _emit_stage(self, k: Kernel, first: Pointer, stride: Int, x: Pointer, factors: Pointer, groups: Int) -> None:
        panels = self.panels
        for group in k.range(groups):
            number, place = group // self._slice_groups, group % self._slice_groups
            memory = first + (number * stride + place * RowGroup.bytes(panels))
            start = group * panels.group_depth
            quantise_group(k, panels, self._vector_unit, RowGroup.at(memory, panels), x + start, factors + start)

    def unpack(self, k: Kernel, unpacked: Pointer, piece: Pointer, steps: Int, ahead: Pointer, pace: Int) -> None:
        k.call(self._key("unpack"), self._emit_unpack, unpacked, piece, steps, ahead, pace)

    def _emit_unpack(self, k: Kernel, unpacked: Pointer, piece: Pointer, steps: Int, ahead: Pointer, pace: Int) -> None:
        panels, form, columns = self.panels, self._unpacked, k.whole_vectors(self.panels.width)
        prefetcher = Prefetcher(k, ahead, pace)
        for group in k.range(steps // panels.group_steps):
            prefetcher.keep_pace(panels.codes_offset)
            source, target = piece + group * panels.group_bytes, unpacked + group * form.group_bytes
            for lanes in k.whole_vectors(form.codes_offset // 2):
                target.cast("bfloat16")[lanes] = source.cast("bfloat16")[lanes]
            for block in k.range(panels.blocks):
                multipliers = _multipliers(panels, source, block)
                for first in k.range(block * BLOCK_STEPS, (block + 1) * BLOCK_STEPS, 4):
                    prefetcher.keep_pace(4 * panels.step_bytes)
                    vectors = (x for n in range(0, 4, panels.bundle_steps) for x in _codes(panels, source, first + n))
                    for step, codes in enumerate(vectors):
                        for lanes, vector, multiplier in zip_longest(columns, codes, multipliers):
                            vector = _as_8_bits(panels, vector, multiplier) if form.bits == 8 else vector
                            (target + form.word_offset(first + step)).cast("int32")[lanes] = vector

    def multiply(self, k: Kernel, call: TileCall, is_unpacked: bool) -> None:
        k.call(self._key("tile" + "_unpacked" * is_unpacked), partial(self._emit, is_unpacked), *call)

    def _emit(self, is_unpacked: bool, k: Kernel, *arguments: Pointer | Int) -> None:
        call, form = TileCall._make(arguments), self._unpacked if is_unpacked else self.panels
        decodes = form.stored_bits < 8
        unit = self._vector_unit if decodes else k.target.unit(form.dtype)
        if unit.has_tile_registers:
            call.clear_unless_resumed(k, form.width)
        for height in each_height(k, unit, call.height, self.fewest_unpacking - 1 if decodes else None):
            streams = height < self.unit.height and not is_unpacked
            prefetcher = self.prefetcher(k, call, streams, is_light=height == 1 and not decodes)
            groups = _Groups(k, form, call, self.row_bytes, prefetcher, self.panels.step_bytes)
            if unit.has_tile_registers:
                groups.on_tile_registers(partial(unit.sums, k, height), height)
            else:
                groups.on_vectors(partial(unit.sums, k, height, form.width), height, unit.short_steps)


def _codes(panels: QuantisedPanels, group: Pointer, step: Index) -> list[list[Int]]:
    """The vectors of each step in the bundle that starts with this one."""
    words = [(group + panels.word_offset(step, n)).cast("int32") for n in range(panels.bundle_words)]
    by_vector = [panels.unbundled([word[lanes] for word in words]) for lanes in group.k.whole_vectors(panels.width)]
    return [list(vectors) for vectors in zip(*by_vector, strict=True)]


def _multipliers(panels: QuantisedPanels, group: Pointer, block: Int) -> list[Int]:
    if not panels.has_multipliers:
        return []
    stored = group + panels.multipliers_offset(block)
    return [stored[lanes].sign_extended(I32) for lanes in group.k.whole_vectors(panels.width)]


def _as_8_bits(panels: QuantisedPanels, codes: Int, multiplier: Int | None) -> Int:
    """multiplier · (code − zero) + 128 in each byte. That fits, so what one byte borrows from the next is repaid."""
    if multiplier is None:
        return codes + (128 - panels.zero) * EACH_BYTE
    pairs = in_both_halves(multiplier).split(I16)
    offsets = (128 - pairs * panels.zero) * 0x0101
    return (codes.split(I16) * pairs + offsets).split(I32)


class _Groups:
    """One call's loop over its groups. The float32 totals stay in memory, and leave the registers to the integers."""

    def __init__(
        self, k: Kernel, form: QuantisedPanels, call: TileCall, row_bytes: int, prefetcher: Prefetcher, step_bytes: int
    ) -> None:
        """`step_bytes` is the size of a step as it is stored, whatever the form."""
        self._k, self._form, self._call, self._row_bytes = k, form, call, row_bytes
        self._prefetcher, self._step_bytes = prefetcher, step_bytes
        self._count = call.steps // form.group_steps

    def on_vectors(self, new_sums: partial, height: int, short_steps: int | None) -> None:
        k, form = self._k, self._form
        run = BLOCK_STEPS if form.bits == 4 else short_steps
        for group in k.range(self._count):
            self._prefetcher.keep_pace(form.codes_offset)
            rows = [self._row(row, group) for row in range(height)]
            starts = [row.start[0].shifted_keeping_sign(8 - form.bits) for row in rows]
            if run:
                results = self._sums_by_runs(new_sums, group, rows, starts, run)
            else:
                sums: IntegerSums = new_sums()
                sums.start_from(starts)
                self._add(sums, group, 0, form.group_steps)
                results = sums.results()
            out, scales = self._call.sums._replace(base=self._call.out.opaque()), self._scales(group)
            # Each is loaded only when its row is due, or LLVM would spill them.
            row_scale = cache(lambda row, group=group: self._row(row, group).scale[0])
            # The first group adds to one row of zeros, which spares clearing all the totals.
            is_first = (group + self._call.resumes).equals(0)
            zeros = k.table([0] * form.width).cast("float32")
            before = Matrix(is_first.select(zeros, out.base), is_first.select(0, k.index(out.stride)))
            for row, lanes, total in results:
                out.row(row)[lanes] = _rescaled(before.row(row), lanes, total, row_scale(row), scales)

    def _sums_by_runs(
        self, new_sums: partial, group: Int, rows: list[RowGroup], starts: list[Int], run: int
    ) -> Iterator[tuple[Index, Lanes, Int]]:
        """The sums of each run of steps are widened, or meet their block's multipliers, and are added up in memory."""
        k, form, by_blocks = self._k, self._form, self._form.bits == 4
        totals = k.stack("int32", len(rows) * form.width)
        for number, start in enumerate(starts):
            for lanes in k.whole_vectors(form.width):
                (totals + number * form.width)[lanes] = 0 if by_blocks else start
        for first in k.range(0, form.group_steps, run):
            sums: IntegerSums = new_sums()
            if by_blocks:
                sums.start_from([row.block_starts[first // BLOCK_STEPS] for row in rows])
            self._add(sums, group, first, run)
            multipliers = _multipliers(form, self._weights(group), first // BLOCK_STEPS)
            memory = Matrix(totals.opaque(), form.width)
            for row, lanes, total in sums.multiplied_results(multipliers) if multipliers else sums.results():
                memory.row(row)[lanes] += total
        memory, columns = Matrix(totals.opaque(), form.width), k.whole_vectors(form.width)
        return ((row, lanes, memory.row(row)[lanes]) for row in range(len(rows)) for lanes in columns)

    def _add(self, sums: IntegerSums, group: Int, first: Index, count: int) -> None:
        for _, steps in sums.adding(*self._factors(group, first), count, unroll=4):
            self._prefetcher.keep_pace(steps * self._step_bytes)

    def on_tile_registers(self, new_sums: partial, height: int) -> None:
        """While the tiles multiply a group, the vector unit rescales the one before it, a few rows after each step."""
        k, form, present = self._k, self._form, self._call.height
        buffers, share = k.stack("int32", 2 * height * form.width), present.ceil_div(form.blocks)

        def totals(group: Int) -> Matrix:
            return Matrix(buffers + (group & 1) * (height * form.width), form.width)

        def rescale_rows(group: Int, start: Index, stop: Int) -> None:
            scales = self._scales(group)
            for row in k.range(start, stop):
                staged = self._row(row, group)
                for lanes in k.whole_vectors(form.width):
                    total = totals(group).row(row)[lanes] + staged.start[0]
                    out = self._call.sums.row(row)
                    out[lanes] = _rescaled(out, lanes, total, staged.scale[0], scales)

        for group in k.range(self._count):
            self._prefetcher.keep_pace(form.codes_offset)
            sums = new_sums()
            for step, steps in sums.adding(*self._factors(group), form.group_steps):
                self._prefetcher.keep_pace_in_a_loop(steps * self._step_bytes)
                with k.when(group > 0):
                    first = step // BLOCK_STEPS * share
                    rescale_rows(group - 1, first, (first + share).min(present))
            sums.store(totals(group))
        rescale_rows(self._count - 1, 0, present)

    def _row(self, row: Index, group: Int) -> RowGroup:
        return RowGroup.at(self._call.rows + (row * self._row_bytes + group * RowGroup.bytes(self._form)), self._form)

    def _weights(self, group: Int) -> Pointer:
        return self._call.piece + group * self._form.group_bytes

    def _factors(self, group: Int, first: Index = 0) -> tuple[Matrix, Matrix | Decoded]:
        """From this step of the group on."""
        form, weights = self._form, self._weights(group) + first * self._form.step_bytes
        left = Streamed(self._row(0, group).codes.cast("int32") + first, self._row_bytes // 4)
        if form.stored_bits == 8:
            return left, Matrix((weights + form.codes_offset).cast("int32"), form.width)
        return left, Decoded(form.bundle_steps, partial(_codes, form, weights))

    def _scales(self, group: Int) -> list[Float]:
        stored = self._weights(group).cast("bfloat16")
        return [widened(stored[lanes], "bfloat16") for lanes in self._k.whole_vectors(self._form.width)]


def _rescaled(before: Pointer, lanes: Lanes, total: Int, row_scale: Float, scales: list[Float]) -> Float:
    return (total.to_float() * row_scale).fma(scales[lanes.start // before.k.lanes], before[lanes])
