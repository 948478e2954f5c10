"""Writes a plan's weights to one file, a tensor at a time."""

from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from tensorlift.plan.statics import Statics, in_one_type
from tensorlift.plan.steps import Matrix, Rows
from tensorlift.weights.packing import Panels, pack

ALIGNMENT = 64
# Linux keeps writes of this size and alignment in huge pages, which decode reads about a tenth faster.
WRITE_BYTES = 2 << 20


class Packed(NamedTuple):
    offset: int
    panels: Panels
    outputs: int


class WeightStore:
    def __init__(self, file: BinaryIO, statics: Statics, panel_width: int) -> None:
        self._file = file
        self._statics = statics
        self._panel_width = panel_width
        self._packed: dict[tuple[Matrix, ...], Packed] = {}
        self._pending = bytearray()

    def finish(self) -> None:
        # An empty file could not be mapped.
        self._file.write(self._pending + bytes(ALIGNMENT))

    def vector(self, values: np.ndarray) -> int:
        return self._write([np.ascontiguousarray(values, np.float32)])

    def matrices(self, matrices: Sequence[Matrix]) -> Packed:
        """An embedding reads the packed form too, so a tied head is stored once."""
        key = tuple(matrices)
        if key not in self._packed:
            arrays = in_one_type([self._stacked(matrix) for matrix in matrices])
            panels = Panels.of(arrays[0], self._panel_width)
            self._packed[key] = Packed(self._write(pack(arrays, panels)), panels, len(arrays[0]))
        return self._packed[key]

    def _stacked(self, matrix: Matrix) -> np.ndarray:
        parts = in_one_type([self._rows(rows) for rows in matrix])
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _rows(self, rows: Rows) -> np.ndarray:
        whole = self._statics.matrix(rows.symbol)
        return whole if rows.indices is None else whole.take(rows.indices, axis=-2)

    def _write(self, pieces: Iterable[np.ndarray]) -> int:
        self._pending += bytes(-len(self._pending) % ALIGNMENT)
        offset = self._file.tell() + len(self._pending)
        for piece in pieces:
            self._pending += piece.data.cast("B")
            if whole := len(self._pending) // WRITE_BYTES * WRITE_BYTES:
                self._file.write(self._pending[:whole])
                del self._pending[:whole]
        return offset
