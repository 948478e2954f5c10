"""Idioms that treat each row, or each element, on its own."""

from enum import StrEnum
from typing import ClassVar

from tensorlift.errors import BadValueError
from tensorlift.specs.base import Epsilon, Size, Spec, Symbol


class SwiGluSpec(Spec, frozen=True):
    """y = silu(gate)·up over `total` elements."""

    total: Size
    gate: Symbol
    up: Symbol
    y: Symbol


class L2NormSpec(Spec, frozen=True):
    """Each row of a rows × cols view becomes x/√(Σx² + eps)."""

    output_fields: ClassVar = ("out",)

    x: Symbol
    out: Symbol
    rows: Size
    cols: int
    eps: Epsilon


class ReductionKind(StrEnum):
    RMSNORM = "Rmsnorm"
    SOFTMAX = "Softmax"


class ReductionSpec(Spec, frozen=True):
    """Per row of a rows × cols view: x/√(mean(x²) + eps)·(offset + weight), or exp(x − max)/Σ."""

    kind: ReductionKind
    x: Symbol
    y: Symbol
    rows: Size
    cols: int
    eps: Epsilon | None
    weight: Symbol | None = None
    offset: float = 0.0

    def __post_init__(self) -> None:
        if self.kind == ReductionKind.SOFTMAX and (self.eps is not None or self.weight is not None):
            raise BadValueError("a softmax has no eps and no weight")
        if self.kind == ReductionKind.RMSNORM and self.eps is None:
            raise BadValueError("an RMS norm needs an eps")
        if self.offset not in (0, 1):
            raise BadValueError(f"a weight's offset is 0 or 1, not {self.offset}")

    @property
    def title(self) -> str:
        return "RmsNorm" if self.kind == ReductionKind.RMSNORM else "Softmax"


class LayerNormSpec(Spec, frozen=True):
    """Per row of a rows × cols view: (x − mean)/√(variance + eps)·weight + bias."""

    x: Symbol
    y: Symbol
    rows: Size
    cols: int
    eps: Epsilon
    weight: Symbol | None = None
    bias: Symbol | None = None


class LinearSpec(Spec, frozen=True):
    """y [..., O] = x [..., I] · weightᵀ [I, O] + bias [O]."""

    x: Symbol
    weight: Symbol
    y: Symbol
    bias: Symbol | None = None


class EmbeddingSpec(Spec, frozen=True):
    """y [..., H] = table [V, H] at ids [...]."""

    ids: Symbol
    table: Symbol
    y: Symbol


class RopeSpec(Spec, frozen=True):
    """y = x·cos + turn(x)·sin along the last axis, where turn maps each pair (a, b) to (−b, a).

    A pair is (i, i + D/2), or (2i, 2i + 1) when interleaved. cos and sin broadcast against x. A partial rotation is
    a slice, this spec and a concatenation.
    """

    x: Symbol
    cos: Symbol
    sin: Symbol
    y: Symbol
    interleaved: bool = False
