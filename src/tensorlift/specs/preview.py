"""What a block-diffusion model computes differently when it previews a block of rows over its committed state."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from tensorlift.errors import BadTypeError, BadValueError
from tensorlift.specs.base import Record, Symbol

# A block's history slot is weighed against this many rows, whatever its own size.
HISTORY_ROWS = 32
WEIGHT_NAMES = ("conv_right", "logit_scale", "history_bias", "history_c")

Weight = TypeVar("Weight")


@dataclass(frozen=True)  # torch.compile cannot construct a Struct.
class GdnPreviewWeights(Generic[Weight]):
    """Vectors, or in a Program their symbols. `conv_right` is [C·(K − 1)] by channel, and the others are [Hv]."""

    conv_right: Weight
    logit_scale: Weight
    history_bias: Weight
    history_c: Weight

    def __post_init__(self) -> None:
        if all(isinstance(x, Symbol) for x in vars(self).values()):
            return
        scale, bias, c = (self._size(name) for name in WEIGHT_NAMES[1:])
        # Of three sizes, the odd one out is the wrong one.
        self.check(self._size("conv_right"), bias if bias == c else scale)

    def check(self, right_taps: int, heads: int) -> None:
        for name, size in zip(WEIGHT_NAMES, (right_taps, heads, heads, heads), strict=True):
            if self._size(name) != size:
                raise BadValueError(f"`{name}` must have {size} elements, not {self._size(name)}")

    def _size(self, name: str) -> Any:
        if (shape := getattr(getattr(self, name), "shape", None)) is None:
            raise BadTypeError(f"`{name}` must be a tensor, not {type(getattr(self, name)).__name__}")
        if len(shape) != 1:
            raise BadValueError(f"`{name}` must be flat, not of shape {list(shape)}")
        return shape[0]


class GdnPreviewSpec(Record, frozen=True):
    """How the CausalConvSpec that writes `conv`, and the GatedDeltaSpec that writes `y`, treat a block of n rows.

    The convolution adds conv_right[c, d − 1]·x[t + d] for the rows of the block. Row t then takes one softmax p over
    logit_scale·q[t]·k[s] for every row s, and history_bias + history_c·ln(n/32). With S the committed state,
    y[t] = Σ p[s]·v[s] + p[history]·D·scale·Sᵀq[t], where D is exp(g[t]) with `decay_history` and otherwise 1.
    """

    conv: Symbol
    y: Symbol
    weights: GdnPreviewWeights[Symbol]
    decay_history: bool = True


class CoresetSpec(Record, frozen=True):
    """A block keeps only its heaviest experts: the softmax that writes `y` sees −∞ for the others.

    An expert's mass is the sum of its probability over the rows that have it in their top `k`. In falling order, with
    ties to the lower index, the first is kept, and each one after less than `top_p` of the mass.
    """

    y: Symbol
    k: int
    top_p: float


class Preview(Record, frozen=True):
    """Besides these changes, attention lets each row of a block see all the others."""

    layers: tuple[GdnPreviewSpec, ...]
    coresets: tuple[CoresetSpec, ...] = ()
