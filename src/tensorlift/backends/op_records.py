"""The records among the arguments of the ops' kernels. They hold tensors at a launch, and arrays in a CPU kernel.

A shape is a constant, on which a kernel is specialised.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# Of the norm that a delta rule may take of its queries and keys.
L2_EPS = 1e-6


@dataclass(frozen=True)
class ConvShape:
    """Either the channels or the tokens are contiguous, in all of the large arrays alike."""

    taps: int
    silu: bool
    channels_last: bool


@dataclass(frozen=True)
class DeltaShape:
    key_size: int
    value_size: int
    normalises: bool


class DeltaOperands(NamedTuple, Generic[T]):
    """q, k [B, T, Hk, Dk], v [B, T, Hv, Dv], g, beta [B, T, Hv] and initial_state [N, Hv, Dk, Dv].

    Each row of the batch is a sequence, unless `cu_seqlens` [N + 1] cuts its only row into N.
    """

    q: T
    k: T
    v: T | None
    g: T
    beta: T
    initial_state: T | None
    cu_seqlens: T | None


# Each is None unless it is wanted. Those of q and k have a row for each value head, which the caller sums by groups.
DeltaGradients = DeltaOperands[T | None]
