"""Quantises weights with a generated kernel. NumPy would take a minute for each billion."""

from collections.abc import Iterator, Sequence

import numpy as np

from tensorlift.backends.cpu.kernels.quantise import QuantiseKernel
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.targets import Target
from tensorlift.weights.packing import FloatType, float_type, in_pieces
from tensorlift.weights.quantised import GROUP, QuantisedPanels


class Quantiser:
    def __init__(self, target: Target, threads: int) -> None:
        self._target, self._threads = target, threads
        self._kernels: dict[tuple[FloatType, int, int], Standalone] = {}

    def __call__(
        self, matrices: Sequence[np.ndarray], panels: QuantisedPanels, factors: np.ndarray
    ) -> Iterator[np.ndarray]:
        """What `pack` is to float panels."""
        key = float_type(matrices[0]), panels.bits, panels.width
        if key not in self._kernels:
            emit = QuantiseKernel(*key).emit
            self._kernels[key] = Standalone(self._target, self._threads, emit, [True, False, True, True, False, False])
        inverses = 1 / (GROUP * factors)
        for parts in in_pieces(matrices, panels):
            packed = np.zeros((panels.count(len(parts[0])), len(parts), panels.bytes), np.uint8)
            for number, part in enumerate(map(np.ascontiguousarray, parts)):
                self._kernels[key](packed[:, number], packed.strides[0], inverses, part, *part.shape)
            yield packed
