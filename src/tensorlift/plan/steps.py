"""The steps of a plan. Each names its operands, and writes one view."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorlift.plan.formula import Formula, X
from tensorlift.plan.statics import Coding, FloatType
from tensorlift.plan.sweeps import Sweeps
from tensorlift.plan.views import Operands, View
from tensorlift.specs import Mask, Symbol
from tensorlift.specs.mixers import PoolOp


class Rows(NamedTuple):
    """Some rows of a static matrix. None stands for all."""

    symbol: Symbol
    indices: tuple[int, ...] | None = None


# Stacked one below the other.
Matrix = tuple[Rows, ...]


@dataclass(eq=False, kw_only=True)
class Step:
    """`specs` are the positions in the Program of the specs that this step computes."""

    output: View
    specs: list[int] = field(default_factory=list)

    @property
    def inputs(self) -> list[View]:
        """Every view that it reads, for passes that follow the data and need no names."""
        fields = [value for name, value in vars(self).items() if name != "output"]
        named = [view for value in fields if isinstance(value, Operands) for view in value.values()]
        return [value for value in fields if isinstance(value, View)] + named

    def replace_inputs(self, change: Callable[[View], View]) -> None:
        for name, value in vars(self).items():
            if isinstance(value, Operands):
                setattr(self, name, Operands({key: change(view) for key, view in value.items()}))
            elif isinstance(value, View) and name != "output":
                setattr(self, name, change(value))


@dataclass(eq=False)
class RowStep(Step):
    """output = formula(operands). The operands have one shape. Under a fold that is [groups, cols], in runs of cols."""

    formula: Formula
    operands: Operands

    @property
    def cols(self) -> int | None:
        return self.operands["x"].shape[-1] if self.formula.has_folds else None


@dataclass(eq=False)
class LookupStep(Step):
    """A table that is `in_rows` is quicker to read than a packed one, but no matmul can share it."""

    ids: View
    table: Matrix
    coding: frozenset[Coding] = frozenset()
    in_rows: bool = False


@dataclass(eq=False)
class SelectStep(Step):
    """Copies the wanted rows of x."""

    x: View


@dataclass(eq=False)
class MatmulStep(Step):
    """output = epilogue(prologue(x, vectors)·Wᵀ for each of the `matrices`, operands).

    The epilogue knows each product by its matrix's name. With `repeat` above 1, each token has that many rows. With
    `expert_ids`, the matrices are cubes, and each row has its own expert. `coding` is empty unless they are coded.
    With `wide_groups`, quantising trades a little accuracy for speed. If x comes from a gated matmul, `gate_and_up` are
    that one's matrices, from which quantising foresees x's large columns.
    """

    x: View
    matrices: dict[str, Matrix]
    repeat: int = 1
    expert_ids: View | None = None
    prologue: Formula = X
    vectors: Operands = field(default_factory=Operands)
    epilogue: Formula = X
    operands: Operands = field(default_factory=Operands)
    coding: frozenset[Coding] = frozenset()
    wide_groups: bool = False
    gate_and_up: tuple[Matrix, ...] = ()

    @property
    def is_plain(self) -> bool:
        return self.repeat == 1 and self.expert_ids is None

    def has_rows_of(self, other: "MatmulStep") -> bool:
        """Whether one staged row serves both."""
        if self.coding != other.coding:
            return False
        ids, other_ids = self.expert_ids, other.expert_ids
        same_experts = ids.same_as(other_ids) if ids and other_ids else ids is other_ids
        same_prologue = self.prologue == other.prologue and self.vectors.same_as(other.vectors)
        return self.repeat == other.repeat and self.x.same_as(other.x) and same_experts and same_prologue


@dataclass(eq=False)
class TopKStep(Step):
    """x is [groups, candidates]."""

    x: View


@dataclass(eq=False)
class GatherStep(Step):
    """Both are [groups, size]."""

    x: View
    indices: View


class MixerStep(Step):
    """Reads other tokens, and so runs on every row."""


@dataclass(eq=False)
class AttentionStep(MixerStep):
    """q, k and v are [heads, size]. Keys and values are kept in `cache_type`.

    The sinks and the biases are contiguous, with a number for each query head, or in a distance's bias a row.
    """

    q: View
    k: View
    v: View
    sinks: View | None
    scale: float
    mask: Mask
    softcap: float | None
    cache_type: FloatType
    slopes: View | None = None
    distance_bias: View | None = None
    key_bias: View | None = None
    key_distance_bias: View | None = None
    buckets: tuple[int, ...] = ()

    @property
    def distances(self) -> int:
        return self.distance_bias.shape[-1] if self.distance_bias else 0

    @property
    def is_latent(self) -> bool:
        """Whether it has one key head, of which the values are the first part. A cache then needs only the keys."""
        start = View(self.k.buffer, self.k.columns[:1, : self.v.size])
        return len(self.k.columns) == 1 and self.v.size < self.k.size and self.v.same_as(start)


@dataclass(eq=False)
class PoolStep(MixerStep):
    """Gives one row for each text. x is contiguous."""

    x: View
    op: PoolOp


def stride_of(optional: View | None) -> int:
    return optional.stride if optional else 0


@dataclass(eq=False)
class ConvStep(MixerStep):
    """output = epilogue(the convolution as "x", operands), for weights [taps, channels].

    The last `right_taps` of the weights meet the rows after a token's, in a preview only.
    """

    x: View
    weights: View
    epilogue: Formula = X
    operands: Operands = field(default_factory=Operands)
    right_taps: int = 0


@dataclass(eq=False)
class DeltaStep(MixerStep):
    """Each operand is [heads, size]. A backend may round the factors of its products to `product_type`."""

    q: View
    k: View
    v: View
    g: View
    beta: View
    scale: float
    product_type: FloatType
    preview_weights: Operands = field(default_factory=Operands)
    decay_history: bool = True


@dataclass(eq=False)
class ScanStep(MixerStep):
    """Each operand is [groups, floats], and `groups` says which of those each item reads.

    Those that are `replayed` vary by token and change the state, so a rewind needs them again.
    """

    sweeps: Sweeps
    operands: Operands
    groups: dict[str, tuple[int, ...]]
    replayed: set[str]
