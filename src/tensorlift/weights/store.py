"""Writes a plan's weights to files, a tensor at a time, and says where they lie."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, Protocol

import msgspec
import numpy as np

from tensorlift.checkpoint.coded import Coded, Format, concatenated
from tensorlift.plan import Plan
from tensorlift.plan.coded_layouts import taken
from tensorlift.plan.statics import FloatType, Statics, Stored, float_type, in_one_type
from tensorlift.plan.steps import LookupStep, MatmulStep, Matrix, Step
from tensorlift.specs import Symbol
from tensorlift.weights.coded_panels import CodedPanels, group_depths, pack_coded
from tensorlift.weights.packing import AnyPanels, Panels, pack
from tensorlift.weights.precision import quantised_bits
from tensorlift.weights.quantised import (
    BLOCK,
    MOST_MULTIPLIER,
    QuantisedPanels,
    column_factors,
    gated_sizes,
    row_lengths,
)
from tensorlift.weights.rotated import pack_rotated, rotated_format

MATRICES, _PLACES, _WIDENINGS = "matrices.bin", "places.json", "widenings.json"
ALIGNMENT = 64
# Linux keeps writes of this size and alignment in huge pages, which decode reads about a tenth faster.
WRITE_BYTES = 2 << 20

Quantise = Callable[[Sequence[np.ndarray], QuantisedPanels, np.ndarray], Iterable[np.ndarray]]
# Each is [experts, outputs, depth]. Either all are arrays of one type, or all are coded and stack with each other.
Cubes = Sequence[Stored]
# Gives cubes in a backend's form for their place. Those that it has to quantise come with their columns' factors.
Packer = Callable[[Cubes, "Placed", np.ndarray | None], Iterable[np.ndarray]]
# The packed matrices, the tables over positions, and the small weights that remain, such as norms and biases.
# A prediction head reads its model's "matrices" too, and has a file for its own.
StoredFile = Literal["matrices", "tables", "vectors", "head_matrices"]


class Forms(Protocol):
    """The forms in which a target's kernels read a matrix of this depth."""

    def panels(self, dtype: FloatType, depth: int) -> Panels: ...

    def quantised_panels(self, bits: int, depth: int, wide_groups: bool = False) -> QuantisedPanels: ...


class Stack(NamedTuple):
    """The matrices that one step reads together, and the bits that were asked for. Coded ones keep their own."""

    matrices: tuple[Matrix, ...]
    bits: int | None
    in_rows: bool = False
    wide_groups: bool = False
    gate_and_up: tuple[Matrix, ...] = ()

    @staticmethod
    def of(step: LookupStep | MatmulStep, bits: Mapping[Step, int]) -> "Stack":
        own_bits = None if step.coding else bits.get(step)
        if isinstance(step, LookupStep):
            return Stack((step.table,), own_bits, in_rows=step.in_rows)
        gate_and_up = step.gate_and_up if own_bits else ()
        return Stack(tuple(step.matrices.values()), own_bits, wide_groups=step.wide_groups, gate_and_up=gate_and_up)

    def placed(self, cubes: Cubes) -> "Placed":
        """At offset 0."""
        return Placed.of(0, cubes, self.bits)._replace(in_rows=self.in_rows, wide_groups=self.wide_groups)

    def factors(self, statics: Statics, cubes: Cubes) -> np.ndarray | None:
        """Of its cubes' columns, if they are still to be quantised."""
        arrays = [cube for cube in cubes if isinstance(cube, np.ndarray)]
        if not (self.bits and arrays):
            return None
        lengths = [row_lengths(*read_cubes(statics, [matrix])) for matrix in self.gate_and_up]
        return column_factors(arrays, gated_sizes(*lengths) if lengths else 1.0)

    def origin(self, statics: Statics) -> object:
        def made_of(matrices: tuple[Matrix, ...]) -> object:
            return [[(statics.origin(symbol), rows) for symbol, rows in matrix] for matrix in matrices]

        return self.bits, self.in_rows, self.wide_groups, made_of(self.matrices), made_of(self.gate_and_up)


class Placed(NamedTuple):
    """Where a stack starts, and the type and shape that each of its matrices had before packing."""

    file: StoredFile
    offset: int
    dtype: FloatType
    experts: int
    outputs: int
    depth: int
    bits: int | None = None  # to which floats were quantised
    format: Format | None = None  # of coded matrices
    in_rows: bool = False
    wide_groups: bool = False

    @staticmethod
    def of(offset: int, cubes: Cubes, bits: int | None) -> "Placed":
        first = cubes[0]
        (experts, outputs, depth), form = first.shape, first.format if isinstance(first, Coded) else None
        return Placed("matrices", offset, float_type(first), experts, outputs, depth, None if form else bits, form)

    def panels(self, forms: Forms) -> AnyPanels:
        if self.in_rows:
            return Panels(self.dtype, 1, self.depth)
        if (form := self.format) and form.is_rotated:
            return forms.quantised_panels(form.bits, self.depth)._replace(blocks=form.group // BLOCK)
        if form:
            return CodedPanels.smallest(form, forms.panels("float32", self.depth).width, self.depth)
        if self.bits:
            return forms.quantised_panels(self.bits, self.depth, self.wide_groups)
        return forms.panels(self.dtype, self.depth)


class WeightFile:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._pending = bytearray()

    def finish(self) -> None:
        # An empty file could not be mapped.
        self._file.write(self._pending + bytes(ALIGNMENT))

    def vector(self, values: np.ndarray) -> int:
        return self.write([np.ascontiguousarray(values, np.float32)])

    def write(self, pieces: Iterable[np.ndarray]) -> int:
        self._pending += bytes(-len(self._pending) % ALIGNMENT)
        offset = self._file.tell() + len(self._pending)
        for piece in pieces:
            self._pending += piece.data.cast("B")
            if whole := len(self._pending) // WRITE_BYTES * WRITE_BYTES:
                self._file.write(self._pending[:whole])
                del self._pending[:whole]
        return offset


def stacks_of(plan: Plan, weights: str) -> list[Stack]:
    """In the order of their last use. An embedding reads the packed form too, so a tied head is stored once."""
    bits = quantised_bits(plan, weights)
    steps = (step for step in reversed(plan.steps) if isinstance(step, LookupStep | MatmulStep))
    return list(dict.fromkeys(Stack.of(step, bits) for step in steps))[::-1]


def pack_stacks(
    stacks: Sequence[Stack],
    statics: Statics,
    packer: Packer,
    directory: Path,
    progress: Callable[[int, int], None],
    read: Callable[[Stack], Cubes] | None = None,
) -> None:
    """`read` may give other cubes than the statics' own."""
    places = []
    with (directory / MATRICES).open("wb") as opened:
        file = WeightFile(opened)
        for stack in stacks:
            cubes = read(stack) if read else read_cubes(statics, stack.matrices)
            place = stack.placed(cubes)
            places.append(place._replace(offset=file.write(packer(cubes, place, stack.factors(statics, cubes)))))
            del cubes  # Or two would be in memory while the next is read.
            progress(len(places), len(stacks))
        file.finish()
    (directory / _PLACES).write_bytes(msgspec.json.encode(places))
    (directory / _WIDENINGS).write_bytes(msgspec.json.encode(statics.widenings))


def read_places(directory: Path) -> list[Placed]:
    return msgspec.json.decode((directory / _PLACES).read_bytes(), type=list[Placed])


def widening_notices(directory: Path) -> list[str]:
    """One for all the large coded matrices that were packed as floats, if there are any."""
    formats = msgspec.json.decode((directory / _WIDENINGS).read_bytes(), type=dict[str, str])
    if not formats:
        return []
    (name, form), *others = formats.items()
    which = f"{name} ({form})" + (f" and {len(others)} other quantised matrices" if others else "")
    return [
        f"{which} had to be widened to float32, which is as exact but takes more memory and time. The model computes"
        " with the weights or regroups their columns, or the format's groups suit no kernel."
    ]


def in_panels(
    forms: Forms, quantise: Quantise, cubes: Cubes, place: Placed, factors: np.ndarray | None
) -> Iterator[np.ndarray]:
    panels = place.panels(forms)
    if coded := [cube for cube in cubes if isinstance(cube, Coded)]:
        assert not isinstance(panels, Panels)
        yield from pack_coded(coded, panels) if isinstance(panels, CodedPanels) else pack_rotated(coded, panels)
        return
    assert not isinstance(panels, CodedPanels)
    arrays = [cube for cube in cubes if isinstance(cube, np.ndarray)]
    experts = zip(*arrays, strict=True)
    if isinstance(panels, Panels):
        yield from (piece for expert in experts for piece in pack(expert, panels))
        return
    assert factors is not None
    yield factors
    yield from (piece for expert in experts for piece in quantise(expert, panels, factors))


def read_cubes(statics: Statics, matrices: Sequence[Matrix]) -> Cubes:
    """Coded matrices stay so, unless no kernel could read them together."""
    stored = {symbol: statics.stored(symbol) for symbol in dict.fromkeys(x.symbol for rows in matrices for x in rows)}
    coded = {symbol: x for symbol, x in stored.items() if isinstance(x, Coded)}
    if len(coded) == len(stored) and _can_pack(list(coded.values())):
        parts = [[coded[x] if rows is None else taken(coded[x], rows, -2) for x, rows in matrix] for matrix in matrices]
        return [(part[0] if len(part) == 1 else concatenated(part)).rearranged(_as_cube) for part in parts]
    arrays = {symbol: statics.plain(x, [symbol]) for symbol, x in stored.items()}
    return list(map(_as_cube, in_one_type([_stacked(matrix, arrays) for matrix in matrices])))


def _can_pack(matrices: Sequence[Coded]) -> bool:
    first, form = matrices[0], matrices[0].format
    if first.is_transposed or not all(map(first.stacks_with, matrices)):
        return False
    if not form.is_rotated:
        return bool(group_depths(form, first.depth))
    own = rotated_format(form.bits, form.group // BLOCK)._replace(name=form.name, dtype=form.dtype)
    sizes = [np.abs(x.multipliers).max() for x in matrices if x.multipliers is not None]
    return form.bits in (4, 6, 8) and form == own and max(sizes, default=0) <= MOST_MULTIPLIER


def _as_cube(array: np.ndarray) -> np.ndarray:
    return array[None] if array.ndim == 2 else array


def _stacked(matrix: Matrix, arrays: Mapping[Symbol, np.ndarray]) -> np.ndarray:
    parts = in_one_type([arrays[symbol] if rows is None else arrays[symbol].take(rows, -2) for symbol, rows in matrix])
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
