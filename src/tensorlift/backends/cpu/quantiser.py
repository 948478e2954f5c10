"""Quantises weights with a generated kernel. NumPy would take a minute for each billion."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from tensorlift.backends.cpu.kernels.quantise import QuantiseKernel
from tensorlift.backends.cpu.standalone import Standalone
from tensorlift.backends.cpu.targets import Target
from tensorlift.plan.statics import float_type
from tensorlift.weights.packing import in_pieces
from tensorlift.weights.quantised import QuantisedPanels


class Quantiser:
    def __init__(self, target: Target, threads: int) -> None:
        self._compiled = cache(lambda kernel: Standalone(target, threads, kernel.emit))

    def __call__(
        self, matrices: Sequence[np.ndarray], panels: QuantisedPanels, factors: np.ndarray
    ) -> Iterator[np.ndarray]:
        """What `pack` is to float panels."""
        quantise = self._compiled(QuantiseKernel(float_type(matrices[0]), panels._replace(depth=0)))
        inverses = 1 / (panels.group_depth * factors)
        for parts in in_pieces(matrices, panels):
            packed = np.zeros((panels.count(len(parts[0])), len(parts), panels.bytes), np.uint8)
            for number, part in enumerate(map(np.ascontiguousarray, parts)):
                quantise(
                    packed=packed[:, number],
                    stride=packed.strides[0],
                    inverses=inverses,
                    matrix=part,
                    rows=len(part),
                    depth=panels.depth,
                )
            yield packed
