"""The steps of a plan. Every value is float32 and has one row per token."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from tensorlift.plan.formula import COPY, Formula
from tensorlift.specs import Mask, Symbol


@dataclass(eq=False)
class Buffer:
    """[rows, width], or, given `values`, one row that all tokens share."""

    width: int
    values: np.ndarray | None = None


@dataclass(frozen=True, eq=False)
class View:
    """A tensor as one token sees it: `columns` has its shape at T = 1, and says where each element lies in a row.

    Layout specs only rearrange `columns`, so they cost nothing at run time.
    """

    buffer: Buffer
    columns: np.ndarray

    @staticmethod
    def fresh(*shape: int) -> "View":
        columns = np.arange(np.prod(shape, dtype=int), dtype=np.int32)
        return View(Buffer(columns.size), columns.reshape(shape))

    @staticmethod
    def shared(values: np.ndarray) -> "View":
        columns = np.arange(values.size, dtype=np.int32).reshape(values.shape)
        return View(Buffer(values.size, values.astype(np.float32).ravel()), columns)

    @property
    def is_shared(self) -> bool:
        return self.buffer.values is not None

    @property
    def shared_values(self) -> np.ndarray:
        assert self.buffer.values is not None
        return self.buffer.values[self.columns.ravel()]

    @property
    def is_contiguous(self) -> bool:
        return self.runs(self.columns.size) is not None

    @property
    def is_whole(self) -> bool:
        return self.columns.size == self.buffer.width and self.is_contiguous

    def runs(self, length: int) -> tuple[int, ...] | None:
        """Where each `length` elements start, if each such group is contiguous."""
        groups = self.columns.reshape(-1, length)
        return tuple(groups[:, 0].tolist()) if (np.diff(groups) == 1).all() else None

    def grouped(self, size: int) -> "View":
        return View(self.buffer, self.columns.reshape(-1, size))

    def same_as(self, other: "View") -> bool:
        return self.buffer is other.buffer and np.array_equal(self.columns.ravel(), other.columns.ravel())


def row_strides(views: list[View]) -> tuple[int, ...]:
    return tuple(0 if view.is_shared else view.buffer.width for view in views)


class Rows(NamedTuple):
    """Some rows of a static matrix. None stands for all."""

    symbol: Symbol
    indices: tuple[int, ...] | None = None


# Stacked one below the other.
Matrix = tuple[Rows, ...]


class RowOp(NamedTuple):
    """Works on groups of `cols` elements. A norm's weight and bias, where it has them, follow x in the inputs."""

    kind: Literal["l2", "rms", "layer", "softmax", "sum", "amax"]
    cols: int
    eps: float = 0.0
    weighted: bool = False
    biased: bool = False

    @property
    def inputs(self) -> int:
        return 1 + self.weighted + self.biased


@dataclass(eq=False)
class Step:
    """`specs` are the positions in the Program of the specs that this step computes."""

    inputs: list[View]
    output: View
    specs: list[int] = field(default_factory=list, kw_only=True)


@dataclass(eq=False)
class MapStep(Step):
    formula: Formula = COPY


@dataclass(eq=False)
class RowStep(Step):
    op: RowOp


@dataclass(eq=False)
class LookupStep(Step):
    table: Matrix


@dataclass(eq=False)
class MatmulStep(Step):
    """output = epilogue(x·W₀ᵀ, x·W₁ᵀ …, further inputs), where x is the first input after `norm`, if there is one.

    With `repeat` above 1, each token has that many rows. If `routed`, the matrices are cubes, and the input after x
    holds each row's expert.
    """

    matrices: list[Matrix]
    norm: RowOp | None = None
    epilogue: Formula = COPY
    repeat: int = 1
    routed: bool = False

    @property
    def is_plain(self) -> bool:
        return self.repeat == 1 and not self.routed

    @property
    def prologue_inputs(self) -> list[View]:
        return self.inputs[: self.norm.inputs if self.norm else 1 + self.routed]

    @property
    def epilogue_inputs(self) -> list[View]:
        return self.inputs[len(self.prologue_inputs) :]


@dataclass(eq=False)
class TopKStep(Step):
    """The input is [groups, candidates]."""


@dataclass(eq=False)
class GatherStep(Step):
    """The inputs are values and indices, each as [groups, size]."""


@dataclass(eq=False)
class MixerStep(Step):
    """Reads other tokens, and so runs on every row."""


@dataclass(eq=False)
class ConvStep(MixerStep):
    """output = epilogue(the convolution, further inputs). The inputs start with x and the weights [taps, channels].

    The last `right_taps` of the weights meet the rows after a token's, in a preview only.
    """

    epilogue: Formula = COPY
    right_taps: int = 0


@dataclass(eq=False)
class DeltaStep(MixerStep):
    """The inputs are q, k, v, g and beta, each as [heads, size], and then any preview's three weights as [heads, 3]."""

    scale: float
    decay_history: bool = True


@dataclass(eq=False)
class CoresetStep(MixerStep):
    """Copies a router's logits, and in a preview masks those of the experts that the block leaves out."""

    count: int
    top_p: float


@dataclass(eq=False)
class AttentionStep(MixerStep):
    """The inputs are q, k and v as [heads, size], then any sinks."""

    scale: float
    mask: Mask
    softcap: float | None


@dataclass(eq=False)
class SelectStep(Step):
    """Copies the rows whose logits are wanted."""
