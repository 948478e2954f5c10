"""Writes a plan's weights to files, a tensor at a time, and says where they lie."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import BinaryIO, Literal, NamedTuple, Protocol

import msgspec
import numpy as np

from tensorlift.plan import Plan
from tensorlift.plan.statics import FloatType, Statics, float_type, in_one_type
from tensorlift.plan.steps import LookupStep, MatmulStep, Matrix, Step
from tensorlift.specs import Symbol
from tensorlift.weights.packing import AnyPanels, Panels, pack
from tensorlift.weights.precision import quantised_bits
from tensorlift.weights.quantised import QuantisedPanels, column_factors

MATRICES, _PLACES = "matrices.bin", "places.json"
ALIGNMENT = 64
# Linux keeps writes of this size and alignment in huge pages, which decode reads about a tenth faster.
WRITE_BYTES = 2 << 20

Quantise = Callable[[Sequence[np.ndarray], QuantisedPanels, np.ndarray], Iterable[np.ndarray]]
# Gives cubes [experts, outputs, depth] in a backend's form, quantised to so many bits if any.
Packer = Callable[[Sequence[np.ndarray], int | None], Iterable[np.ndarray]]
# The packed matrices, the tables over positions, and the small weights that remain, such as norms and biases.
StoredFile = Literal["matrices", "tables", "vectors"]


class Forms(Protocol):
    """The forms in which a target's kernels read a matrix of this depth."""

    def panels(self, dtype: FloatType, depth: int) -> Panels: ...

    def quantised_panels(self, bits: int, depth: int) -> QuantisedPanels: ...


class Stack(NamedTuple):
    """The matrices that one step reads together."""

    matrices: tuple[Matrix, ...]
    bits: int | None

    @staticmethod
    def of(step: LookupStep | MatmulStep, bits: Mapping[Step, int]) -> "Stack":
        return Stack((step.table,) if isinstance(step, LookupStep) else tuple(step.matrices.values()), bits.get(step))

    def origin(self, statics: Statics) -> object:
        return self.bits, [[(statics.origin(symbol), rows) for symbol, rows in matrix] for matrix in self.matrices]


class Placed(NamedTuple):
    """Where a stack starts, and the type and shape that each of its matrices had before packing."""

    file: StoredFile
    offset: int
    dtype: FloatType
    experts: int
    outputs: int
    depth: int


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
    """In the order of their first use. An embedding reads the packed form too, so a tied head is stored once."""
    bits = quantised_bits(plan, weights)
    return list(dict.fromkeys(Stack.of(step, bits) for step in plan.steps if isinstance(step, LookupStep | MatmulStep)))


def pack_stacks(
    stacks: Sequence[Stack], statics: Statics, packer: Packer, directory: Path, progress: Callable[[int, int], None]
) -> None:
    places = []
    with (directory / MATRICES).open("wb") as opened:
        file = WeightFile(opened)
        for matrices, bits in stacks:
            cubes = read_cubes(statics, matrices)
            places.append(Placed("matrices", file.write(packer(cubes, bits)), float_type(cubes[0]), *cubes[0].shape))
            del cubes  # Or two would be in memory while the next is read.
            progress(len(places), len(stacks))
        file.finish()
    (directory / _PLACES).write_bytes(msgspec.json.encode(places))


def read_places(directory: Path) -> list[Placed]:
    return msgspec.json.decode((directory / _PLACES).read_bytes(), type=list[Placed])


def in_panels(forms: Forms, quantise: Quantise, cubes: Sequence[np.ndarray], bits: int | None) -> Iterator[np.ndarray]:
    panels = panels_for(forms, float_type(cubes[0]), cubes[0].shape[-1], bits)
    if isinstance(panels, QuantisedPanels):
        yield (factors := column_factors(cubes))
    for expert in zip(*cubes, strict=True):
        yield from pack(expert, panels) if isinstance(panels, Panels) else quantise(expert, panels, factors)


def panels_for(forms: Forms, dtype: FloatType, depth: int, bits: int | None) -> AnyPanels:
    return forms.quantised_panels(bits, depth) if bits else forms.panels(dtype, depth)


def read_cubes(statics: Statics, matrices: Sequence[Matrix]) -> list[np.ndarray]:
    """Each as [experts, outputs, depth], all in one type."""
    read = cache(statics.stored)  # Gate and up may be rows of one tensor.
    arrays = in_one_type([_stacked(matrix, read) for matrix in matrices])
    return [array[None] if array.ndim == 2 else array for array in arrays]


def _stacked(matrix: Matrix, read: Callable[[Symbol], np.ndarray]) -> np.ndarray:
    parts = in_one_type([read(symbol) if rows is None else read(symbol).take(rows, -2) for symbol, rows in matrix])
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
