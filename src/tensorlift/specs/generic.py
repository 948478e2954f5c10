"""What no idiom covers: pointwise maps, row folds, layout changes, and ops that could not be lowered at all."""

from typing import Literal

from tensorlift.specs.base import Spec, Symbol

MapOp = Literal[
    "add", "mul", "pow", "max", "min", "lt", "le", "eq", "where",
    "abs", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "bfloat16", "float16",
]  # fmt: skip
FoldOp = Literal["sum", "amax"]


class MapSpec(Spec, frozen=True):
    """y = op(*operands), with broadcasting. Truth is 1 and 0; an op named after a type rounds to that type."""

    op: MapOp
    operands: tuple[Symbol | float, ...]
    y: Symbol


class FoldSpec(Spec, frozen=True):
    """y [..., 1] = the sum or maximum of x along its last axis."""

    op: FoldOp
    x: Symbol
    y: Symbol


class LayoutSpec(Spec, frozen=True):
    """Moves or repeats elements, and computes nothing."""


class ReshapeSpec(LayoutSpec, frozen=True):
    x: Symbol
    y: Symbol


class ExpandSpec(LayoutSpec, frozen=True):
    x: Symbol
    y: Symbol


class PermuteSpec(LayoutSpec, frozen=True):
    x: Symbol
    y: Symbol
    axes: tuple[int, ...]


class SliceSpec(LayoutSpec, frozen=True):
    """Every `step`th element along `axis` from `start` on, as many as y holds."""

    x: Symbol
    y: Symbol
    axis: int
    start: int
    step: int


class TakeSpec(LayoutSpec, frozen=True):
    x: Symbol
    y: Symbol
    axis: int
    indices: tuple[int, ...]


class ConcatSpec(LayoutSpec, frozen=True):
    parts: tuple[Symbol, ...]
    y: Symbol
    axis: int


class UnloweredSpec(Spec, frozen=True):
    """Stands in for a PyTorch op that was refused, so that the Program's data flow stays whole."""

    op: str
    operands: tuple[Symbol, ...]
    y: Symbol
