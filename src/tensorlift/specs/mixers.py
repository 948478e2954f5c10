"""Idioms that mix tokens. Each implies the state that a sequence keeps for it."""

from typing import Literal

from msgspec import UNSET, UnsetType

from tensorlift.specs.base import Record, Spec, Symbol


class Mask(Record, frozen=True, omit_defaults=True):
    """Query i sees key j unless j > i (causal), j ≤ i − window, j ≥ i + ahead, or they lie in different chunks."""

    causal: bool = False
    window: int | None = None
    chunk: int | None = None
    ahead: int | None = None


class AttentionSpec(Spec, frozen=True):
    """y [..., Tq, Dv] = softmax(cap(scale·q·kᵀ) + biases, under the mask)·v, for q [..., Tq, D].

    Leading axes count as heads, and query head h reads head ⌊h/group⌋ of k [..., Tk, D] and v [..., Tk, Dv].
    cap(s) is softcap·tanh(s/softcap). `sinks` [H] or [H, Tq] are one more logit per query head, whose value is zero.

    To the score of query i for key j, in head h, the biases add:

        slopes [H]                       −slopes[h]·|i − j|, which is ALiBi
        distance_bias [H, 1 or Tq, R]    its entry in the bucket of i − j
        key_distance_bias [H, Tk, R]     the entry of its row j in that bucket. Only an encoder has it
        key_bias [H, 1, Tk]              its entry at j. A query for which these hide every key gives zeros

    An encoder's 2n + 1 `buckets` are those of the distances −n to n, and the outermost serve for any beyond.
    Without them, the bucket is i − j, clipped to the table.

    No sequence may begin with an id in `padding`. Such a token sees no key, and the code lets it see later ones.
    """

    q: Symbol
    k: Symbol
    v: Symbol
    y: Symbol
    scale: float
    group: int = 1
    mask: Mask = Mask()
    softcap: float | None = None
    sinks: Symbol | None = None
    # JSON leaves these out where they are unset.
    slopes: Symbol | UnsetType = UNSET
    distance_bias: Symbol | UnsetType = UNSET
    key_bias: Symbol | UnsetType = UNSET
    padding: tuple[int, ...] | UnsetType = UNSET
    key_distance_bias: Symbol | UnsetType = UNSET
    buckets: tuple[int, ...] | UnsetType = UNSET


PoolOp = Literal["first", "last", "sum", "mean", "amax"]


class PoolSpec(Spec, frozen=True):
    """y = x with its token axis, of size T, reduced to size 1. Only an encoder has it."""

    op: PoolOp
    x: Symbol
    y: Symbol


class CausalConvSpec(Spec, frozen=True):
    """y [B, C, T] at t = Σⱼ weight [C, K] at j · x at t − (K − 1) + j, where x is zero before the start."""

    x: Symbol
    weight: Symbol
    y: Symbol


class GatedDeltaSpec(Spec, frozen=True):
    """Per token and value head: S ← eᵍ·S, then S ← S + beta·k·(v − Sᵀk)ᵀ, then y = scale·Sᵀq. S starts at zero.

    q and k are [B, T, Hk, Dk], v and y [B, T, Hv, Dv], and g and beta [B, T, Hv]. Value head h reads key head
    ⌊h·Hk/Hv⌋.
    """

    q: Symbol
    k: Symbol
    v: Symbol
    g: Symbol
    beta: Symbol
    y: Symbol
    scale: float
