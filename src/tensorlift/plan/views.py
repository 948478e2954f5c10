"""Where a plan's values lie. A buffer has rows, and a view says which of a row's columns make a tensor."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from tensorlift.plan.formula import Formula

# Which rows a buffer has: one for each token of a pass, or only for the tokens whose results are wanted.
# After pooling, each text has one wanted row.
RowSpace = Literal["tokens", "wanted"]
# Indices are integers. Formulas compute in float32, and convert whatever they read and write.
ElementType = Literal["float32", "int32"]
# The buffers that each pass brings with it: a plan's inputs, and the output of the entry point that it runs.
# A prediction head also takes hidden states, which a pass may give beside its output.
# An encoder's "marks" are its further integers for each token, such as token types.
Port = Literal["ids", "positions", "marks", "output", "hidden_in", "hidden_out"]


@dataclass(eq=False)
class Buffer:
    """[the rows of its space, width], or, given `values`, one row that all tokens share."""

    width: int
    dtype: ElementType = "float32"
    space: RowSpace = "tokens"
    values: np.ndarray | None = None
    port: Port | None = None


@dataclass(frozen=True, eq=False)
class View:
    """A tensor as one token sees it: `columns` has its shape at T = 1, and says where each element lies in a row.

    Layout specs only rearrange `columns`, so they cost nothing at run time.
    """

    buffer: Buffer
    columns: np.ndarray

    @staticmethod
    def whole(buffer: Buffer) -> "View":
        return View(buffer, np.arange(buffer.width, dtype=np.int32))

    @staticmethod
    def fresh(*shape: int, dtype: ElementType = "float32") -> "View":
        return View.whole(Buffer(int(np.prod(shape)), dtype)).reshaped(*shape)

    @staticmethod
    def shared(values: np.ndarray) -> "View":
        return View.whole(Buffer(values.size, values=values.astype(np.float32).ravel())).reshaped(*values.shape)

    @property
    def size(self) -> int:
        return self.columns.size

    @property
    def shape(self) -> tuple[int, ...]:
        return self.columns.shape

    @property
    def stride(self) -> int:
        """From one token's row to the next."""
        return 0 if self.is_shared else self.buffer.width

    @property
    def is_shared(self) -> bool:
        return self.buffer.values is not None

    @property
    def shared_values(self) -> np.ndarray:
        assert self.buffer.values is not None
        return self.buffer.values[self.columns.ravel()]

    @property
    def is_contiguous(self) -> bool:
        return self.runs(self.size) is not None

    @property
    def is_whole(self) -> bool:
        return self.size == self.buffer.width and self.is_contiguous

    def runs(self, length: int) -> tuple[int, ...] | None:
        """Where each `length` elements start, if each such group is contiguous."""
        groups = self.columns.reshape(-1, length)
        return tuple(groups[:, 0].tolist()) if (np.diff(groups) == 1).all() else None

    def reshaped(self, *shape: int) -> "View":
        return View(self.buffer, self.columns.reshape(shape))

    def broadcast(self, shape: tuple[int, ...]) -> "View":
        return View(self.buffer, np.broadcast_to(self.columns, shape))

    def same_as(self, other: "View") -> bool:
        return self.buffer is other.buffer and np.array_equal(self.columns.ravel(), other.columns.ravel())


class Operands(dict[str, View]):
    """The views that a formula reads, by the names of its inputs."""

    def read(self, view: View) -> Formula:
        """The input that reads this view. A new view gets the next name of x, x1, x2 and so on."""
        name = next((name for name, known in self.items() if known.same_as(view)), f"x{len(self) or ''}")
        self[name] = view
        return Formula.input(name)

    def same_as(self, other: "Operands") -> bool:
        return list(self) == list(other) and all(view.same_as(other[name]) for name, view in self.items())
