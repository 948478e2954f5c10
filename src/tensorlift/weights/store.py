"""Writes a plan's weights to one file, a tensor at a time."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import BinaryIO, Literal, NamedTuple, Protocol, cast

import numpy as np

from tensorlift.plan.statics import FloatType, Statics, float_type, in_one_type
from tensorlift.plan.steps import Matrix
from tensorlift.plan.tables import Table
from tensorlift.specs import Symbol
from tensorlift.weights.packing import AnyPanels, Panels, pack
from tensorlift.weights.quantised import QuantisedPanels, column_factors

ALIGNMENT = 64
# Linux keeps writes of this size and alignment in huge pages, which decode reads about a tenth faster.
WRITE_BYTES = 2 << 20

Quantise = Callable[[Sequence[np.ndarray], QuantisedPanels, np.ndarray], Iterable[np.ndarray]]


class Forms(Protocol):
    """The forms in which a target's kernels read a matrix of this depth."""

    def panels(self, dtype: FloatType, depth: int) -> Panels: ...

    def quantised_panels(self, bits: int, depth: int) -> QuantisedPanels: ...


class Packed(NamedTuple):
    file: Literal["weights"]
    offset: int
    panels: AnyPanels
    outputs: int
    experts: int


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


class WeightStore(WeightFile):
    def __init__(self, file: BinaryIO, statics: Statics, forms: Forms, quantise: Quantise) -> None:
        super().__init__(file)
        self._statics = statics
        self._forms = forms
        self._quantise = quantise
        self._packed: dict[tuple[int | None, tuple[Matrix, ...]], Packed] = {}

    def matrices(self, matrices: Sequence[Matrix], bits: int | None) -> Packed:
        """An embedding reads the packed form too, so a tied head is stored once."""
        key = bits, tuple(matrices)
        if key not in self._packed:
            cubes = read_cubes(self._statics, matrices)
            source, (experts, outputs, depth) = float_type(cubes[0]), cubes[0].shape
            panels = self._forms.quantised_panels(bits, depth) if bits else self._forms.panels(source, depth)
            self._packed[key] = Packed("weights", self.write(self._pack(cubes, panels)), panels, outputs, experts)
        return self._packed[key]

    def _pack(self, cubes: Sequence[np.ndarray], panels: AnyPanels) -> Iterable[np.ndarray]:
        if isinstance(panels, QuantisedPanels):
            yield (factors := column_factors(cubes))
        for expert in zip(*cubes, strict=True):
            yield from pack(expert, panels) if isinstance(panels, Panels) else self._quantise(expert, panels, factors)


class _TableCube(list[Table]):
    """Stands for an array [1, context, width] that is never in memory. Packing reads it by slices of rows."""

    def __init__(self, table: Table) -> None:
        super().__init__([table])
        self.shape, self.dtype = (1, *table.shape), table.dtype


def read_cubes(statics: Statics, matrices: Sequence[Matrix]) -> list[np.ndarray]:
    """Each as [experts, outputs, depth], all in one type."""
    if (symbol := matrices[0][0].symbol) in statics.tables:
        return [cast(np.ndarray, _TableCube(statics.tables[symbol]))]
    read = cache(statics.stored)  # Gate and up may be rows of one tensor.
    arrays = in_one_type([_stacked(matrix, read) for matrix in matrices])
    return [array[None] if array.ndim == 2 else array for array in arrays]


def _stacked(matrix: Matrix, read: Callable[[Symbol], np.ndarray]) -> np.ndarray:
    parts = in_one_type([read(symbol) if rows is None else read(symbol).take(rows, -2) for symbol, rows in matrix])
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
