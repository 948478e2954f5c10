"""The packed form of a matrix [outputs, depth].

Outputs are cut into panels of one tile's width. A panel holds, for each step along the depth, that step's values for
all of its outputs. bfloat16 takes two neighbours per step, which then fill one 32-bit lane. Zeros pad the outputs to
whole panels, and the steps to whole instructions. Matrices that one kernel multiplies together, such as gate and up,
take turns panel by panel. A cube of experts is packed one expert after another.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tensorlift.arithmetic import ceil_div, round_up
from tensorlift.plan.statics import FloatType
from tensorlift.weights.coded_panels import CodedPanels
from tensorlift.weights.quantised import QuantisedPanels

_PIECE_BYTES = 1 << 20


class Panels(NamedTuple):
    dtype: FloatType
    width: int
    depth: int
    step_multiple: int = 1

    @property
    def per_step(self) -> int:
        return 2 if self.dtype == "bfloat16" else 1

    @property
    def steps(self) -> int:
        return round_up(ceil_div(self.depth, self.per_step), self.step_multiple)

    @property
    def bytes(self) -> int:
        return self.steps * self.step_bytes

    @property
    def step_bytes(self) -> int:
        return self.width * (2 if self.dtype == "float16" else 4)

    @property
    def header_bytes(self) -> int:
        return 0

    def count(self, outputs: int) -> int:
        return ceil_div(outputs, self.width)


AnyPanels = Panels | QuantisedPanels | CodedPanels


def in_pieces(matrices: Sequence[np.ndarray], panels: AnyPanels) -> Iterator[list[np.ndarray]]:
    """The same rows of each matrix, as many whole panels at a time as stay in the cache."""
    rows = panels.width * max(1, _PIECE_BYTES // panels.bytes)
    for start in range(0, len(matrices[0]), rows):
        yield [matrix[start : start + rows] for matrix in matrices]


def pack(matrices: Sequence[np.ndarray], panels: Panels) -> Iterator[np.ndarray]:
    """The packed form of matrices of one shape and type, piece by piece."""
    for parts in in_pieces(matrices, panels):
        count = panels.count(len(parts[0]))
        padded = np.zeros((len(matrices), count * panels.width, panels.steps * panels.per_step), matrices[0].dtype)
        for target, part in zip(padded, parts, strict=True):
            target[: len(part), : panels.depth] = part
        lanes = padded.view(np.uint32) if panels.per_step == 2 else padded
        by_panel = lanes.reshape(len(matrices), count, panels.width, panels.steps)
        yield np.ascontiguousarray(by_panel.transpose(1, 0, 3, 2))
