"""Routing and experts. Every routing variant is these specs with maps and softmaxes between them."""

import msgspec

from tensorlift.errors import BadTypeError
from tensorlift.specs.base import Spec, Symbol


class TopKSpec(Spec, frozen=True):
    """y [..., k] = the indices of the k largest of x [..., n], largest first and with ties to the lower index."""

    x: Symbol
    y: Symbol
    k: int


class GatherSpec(Spec, frozen=True):
    """y [..., k] = x [..., n] at indices [..., k], row by row."""

    x: Symbol
    indices: Symbol
    y: Symbol


class ExpertLinearSpec(Spec, frozen=True):
    """y [..., 1, O] = x [..., 1, I] · weightᵀ, where ids [...] choose each row's matrix of weight [E, O, I]."""

    x: Symbol
    ids: Symbol
    weight: Symbol
    y: Symbol


class MoeReceivedSelection(msgspec.Struct, frozen=True):
    """Which gradients of received experts are wanted: the input's, and each cube's."""

    input: bool = False
    gate: bool = False
    up: bool = False
    down: bool = False

    def __post_init__(self) -> None:
        for name, value in msgspec.structs.asdict(self).items():
            if not isinstance(value, bool):
                raise BadTypeError(f"`{name}` must be True or False, not {value!r}")
