"""The recurrences that a function is compared with, each written as the step for one token.

The same code is the probes' reference, in a plain loop, and what the trace holds in the function's place, as a scan.

A role's shape is spelled in T for the tokens, H heads, G groups of heads that share their keys, and the widths K of a
key and V of a value. Operands come in the standard form of `Layout`, and the result is [batch, T, H, V].
"""

from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tensorlift.frontend.holding.recurrences.calls import Watch
from tensorlift.frontend.loops.markers import Step
from tensorlift.reference.mixers import gated_delta

Scan = Callable[[Step, Sequence[Tensor], Sequence[Tensor]], Tensor]

_LARGEST_EPS = 1e-3


class Role(NamedTuple):
    shapes: tuple[str, ...]
    is_optional: bool


def _required(*shapes: str) -> Role:
    return Role(shapes, is_optional=False)


def _optional(*shapes: str) -> Role:
    return Role(shapes, is_optional=True)


_VECTORS = {"q": _required("TGK"), "k": _required("TGK"), "v": _required("THV")}
_INITIAL_STATE = {"initial": _optional("HKV"), "initial_transposed": _optional("HVK")}


class Draw(NamedTuple):
    """Random numbers in an operand's shape, and the magnitudes that a probe wants."""

    normal: Tensor
    uniform: Tensor
    size: float  # of queries, keys and values
    rate: float  # the steepest decay is e^−rate for a token
    step: float  # of a state space model


class Gate(NamedTuple):
    """A way to give a decay of e^−rate."""

    from_rate: Callable[[Tensor], Tensor]
    to_log: Callable[[Tensor], Tensor]


def _log_sigmoid(x: Tensor) -> Tensor:
    return -F.softplus(-x)


def _inverse_softplus(x: Tensor) -> Tensor:
    return x.clamp_min(1e-30).expm1().log()


LOG = Gate(torch.neg, lambda x: x)
RATE = Gate(lambda rate: rate, torch.neg)
LOG_RATE = Gate(lambda rate: rate.clamp_min(1e-30).log(), lambda x: -x.exp())
LOGIT = Gate(lambda rate: -_inverse_softplus(rate), _log_sigmoid)
FACTOR = Gate(lambda rate: (-rate).exp(), torch.log)


def l2_norm(x: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + eps)


def _over_clamped_length(x: Tensor, eps: float) -> Tensor:
    return x / (x * x).sum(-1, keepdim=True).sqrt().clamp_min(eps)


def _over_padded_length(x: Tensor, eps: float) -> Tensor:
    return x / ((x * x).sum(-1, keepdim=True).sqrt() + eps)


def _epsilons(seen: Watch) -> list[float]:
    return [number for number in seen.numbers if 0 < number <= _LARGEST_EPS]


@dataclass(frozen=True)
class Form:
    TITLE: ClassVar[str]
    ROLES: ClassVar[dict[str, Role]]

    scale: float = 1.0  # of the result

    @classmethod
    def variants(cls, roles: Container[str], seen: Watch, key_width: int) -> Iterator[Self]:
        """The usual spellings, with the constants that the function was seen to use."""
        raise NotImplementedError

    def sample(self, role: str, draw: Draw) -> Tensor:
        """Values for which the recurrence is stable."""
        return draw.size * draw.normal

    def unscaled(self, scan: Scan, *args: Any, **operands: Any) -> Tensor:
        raise NotImplementedError

    def __call__(self, scan: Scan, operands: dict[str, Tensor]) -> Tensor:
        y = self.unscaled(scan, **operands)
        return y if self.scale == 1 else y * self.scale


@dataclass(frozen=True)
class LinearAttention(Form):
    """S ← decay·S + beta·k·vᵀ, and y = Sᵀq. A delta rule `corrects`: it writes v − Sᵀk in place of v.

    By the shape of its gate, this is lightning attention, gated linear attention, or KDA.
    """

    TITLE = "a linear attention"
    ROLES = _VECTORS | {"gate": _optional("TH1", "THK", "H1", "HK"), "beta": _optional("TH1")} | _INITIAL_STATE
    _CORRECTS: ClassVar[tuple[bool, ...]] = (True, False)
    _GATES: ClassVar[tuple[Gate, ...]] = (LOG, RATE, LOGIT, FACTOR)

    corrects: bool = True
    gate: Gate = LOG
    norm: Callable[[Tensor, float], Tensor] | None = None  # of queries and keys
    eps: float = 0.0

    @classmethod
    def variants(cls, roles: Container[str], seen: Watch, key_width: int) -> Iterator[Self]:
        norms = [(None, 0.0), *product((l2_norm, _over_clamped_length, _over_padded_length), _epsilons(seen))]
        for gate, corrects, (norm, eps) in product(cls._GATES if "gate" in roles else [LOG], cls._CORRECTS, norms):
            yield cls(corrects=corrects, gate=gate, norm=norm, eps=eps)

    def sample(self, role: str, draw: Draw) -> Tensor:
        match role:
            case "gate":
                return self.gate.from_rate(draw.rate * draw.uniform)
            case "beta":
                return 2 * draw.uniform
            # A delta rule diverges on long keys, unless it has only two.
            case "k" if self.corrects and not self.norm and draw.normal.shape[1] > 2:
                return draw.normal * min(draw.size, 0.5 * draw.normal.shape[-1] ** -0.5)
        return super().sample(role, draw)

    def unscaled(self, scan: Scan, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None = None, **rest: Any) -> Tensor:
        if gate is not None:
            rest["decay"] = gate if self.gate == FACTOR else self.gate.to_log(gate).exp()
        return _outer_products(scan, self._normalised(q), self._normalised(k), v, corrects=self.corrects, **rest)

    def _normalised(self, x: Tensor) -> Tensor:
        return self.norm(x, self.eps) if self.norm else x


@dataclass(frozen=True)
class GatedDelta(LinearAttention):
    """The case that has a spec of its own, and so the spec's reference in place of a step."""

    TITLE = "a gated delta rule"
    ROLES = _VECTORS | {"gate": _required("TH"), "beta": _required("TH")}
    _CORRECTS = (True,)
    _GATES = (LOG, RATE, LOGIT)

    def __call__(self, scan: Scan, operands: dict[str, Tensor]) -> Tensor:
        q, k, v, gate, beta = (operands[role] for role in self.ROLES)
        g = self.gate.to_log(gate)
        y: Tensor = held_gated_delta(self._normalised(q), self._normalised(k), v, g, beta, self.scale)
        return y


@torch.library.custom_op("tensorlift::held_gated_delta", mutates_args=())
def held_gated_delta(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float) -> Tensor:
    return torch.from_numpy(scale * gated_delta(*(x.double().numpy() for x in (q, k, v, g, beta)))).to(v.dtype)


@held_gated_delta.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float) -> Tensor:
    return v.new_empty(v.shape)


@dataclass(frozen=True)
class StateSpace(Form):
    """S ← e^(dt·a)·S + dt·k·vᵀ, and y = (Sᵀq + skip·v)·silu(z). Mamba calls q, k, v and skip C, B, x and D.

    dt gets its bias, a softplus and its limits, in that order. In Mamba-1 each channel is a head.
    """

    TITLE = "a state space model"
    ROLES = _VECTORS | {"dt": _required("TH1"), "a": _required("H1", "HK"), "skip": _optional("H1", "HV")}
    ROLES |= {"bias": _optional("H1"), "z": _optional("THV")} | _INITIAL_STATE

    gate: Gate = LOG
    softplus: bool = True
    lower: float | None = None
    upper: float | None = None

    @classmethod
    def variants(cls, roles: Container[str], seen: Watch, key_width: int) -> Iterator[Self]:
        limits = [*seen.lower_limits, None], [*seen.upper_limits, None]
        for gate, softplus, lower, upper in product((LOG, LOG_RATE, RATE), (True, False), *limits):
            yield cls(gate=gate, softplus=softplus, lower=lower, upper=upper)

    def sample(self, role: str, draw: Draw) -> Tensor:
        match role:
            case "dt":
                return _inverse_softplus(draw.step * draw.uniform) if self.softplus else draw.step * draw.uniform
            case "bias":
                return draw.uniform * (1 if self.softplus else draw.step)
            case "a":
                return self.gate.from_rate(draw.rate / draw.step * draw.uniform)
            case "skip":  # It must not drown the other term.
                return draw.size**2 * draw.step * draw.normal
        return super().sample(role, draw)

    def unscaled(
        self,
        scan: Scan,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dt: Tensor,
        a: Tensor,
        skip: Tensor | None = None,
        bias: Tensor | None = None,
        z: Tensor | None = None,
        **initial: Any,
    ) -> Tensor:
        dt = dt if bias is None else dt + bias
        dt = F.softplus(dt) if self.softplus else dt
        dt = dt if self.lower is None and self.upper is None else dt.clamp(self.lower, self.upper)
        y = _outer_products(scan, q, k, v * dt, decay=(dt * self.gate.to_log(a)).exp(), **initial)
        y = y if skip is None else y + skip * v
        return y if z is None else y * F.silu(z)


@dataclass(frozen=True)
class MatrixLstm(Form):
    """C ← f·C + i·k·vᵀ, n ← f·n + i·k, and y = Cᵀq / (max(|n·q|, 1) + eps·eᵐ), with f = σ(forget) and i = e^write.

    C and n are kept divided by eᵐ, where m is the running maximum of their logarithmic weights.
    """

    TITLE = "an mLSTM"
    ROLES = _VECTORS | {"write": _required("TH1"), "forget": _required("TH1")}

    query_scale: float = 1.0
    eps: float = 0.0

    @classmethod
    def variants(cls, roles: Container[str], seen: Watch, key_width: int) -> Iterator[Self]:
        for query_scale, eps in product((key_width**-0.5, 1.0), [*_epsilons(seen), 0.0]):
            yield cls(query_scale=query_scale, eps=eps)

    def sample(self, role: str, draw: Draw) -> Tensor:
        match role:
            case "write":  # Only large ones show eps.
                return 8 * draw.normal
            case "forget":
                return LOGIT.from_rate(draw.rate * draw.uniform)
            case "q" | "k":  # If n·q cancelled, dividing by it would magnify the function's rounding.
                return draw.size * draw.uniform
        return super().sample(role, draw)

    def unscaled(self, scan: Scan, q: Tensor, k: Tensor, v: Tensor, write: Tensor, forget: Tensor) -> Tensor:
        def step(states: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
            (cell, normaliser, old_max), (q, k, v, write, forget) = states, rows
            new_max = torch.maximum(forget + old_max, write)
            decay, k = (forget + old_max - new_max).exp(), (write - new_max).exp() * k
            cell, normaliser = decay.unsqueeze(-1) * cell + _outer(k, v), decay * normaliser + k
            weight = (normaliser * q).sum(-1, keepdim=True).abs()
            return [cell, normaliser, new_max], _read(cell, q) / (torch.maximum(weight, (-new_max).exp()) + self.eps)

        (batch, _, heads, value_width), key_width = v.shape, k.shape[-1]
        initial = [_zeros(v, batch, heads, *sizes) for sizes in ((key_width, value_width), (key_width,), (1,))]
        q, k = _for_each_head(q * self.query_scale, heads), _for_each_head(k, heads)
        return scan(step, initial, [q, k, v, write, _log_sigmoid(forget)])


FORMS: tuple[type[Form], ...] = (GatedDelta, StateSpace, LinearAttention, MatrixLstm)


def _outer_products(
    scan: Scan,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    corrects: bool = False,
    initial: Tensor | None = None,
    initial_transposed: Tensor | None = None,
    **factors: Tensor,
) -> Tensor:
    """The factors are `decay` and `beta`. Either may be absent, or the same for all tokens."""
    batch, _, heads, value_width = v.shape
    if initial is None and initial_transposed is not None:
        initial = initial_transposed.transpose(-1, -2)
    elif initial is None:
        initial = _zeros(v, batch, heads, k.shape[-1], value_width)
    varying = {name: x for name, x in factors.items() if x.dim() == v.dim()}

    def step(states: Sequence[Tensor], rows: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
        (state,), (q, k, v, *rest) = states, rows
        now = factors | dict(zip(varying, rest, strict=True))
        state = state * now["decay"].unsqueeze(-1) if "decay" in now else state
        v = v - _read(state, k) if corrects else v
        state = state + _outer(k, now["beta"] * v if "beta" in now else v)
        return [state], _read(state, q)

    return scan(step, [initial], [_for_each_head(q, heads), _for_each_head(k, heads), v, *varying.values()])


def _zeros(like: Tensor, *shape: int) -> Tensor:
    return torch.zeros(shape, dtype=like.dtype, device=like.device)


def _outer(k: Tensor, v: Tensor) -> Tensor:
    return k.unsqueeze(-1) * v.unsqueeze(-2)


def _read(state: Tensor, key: Tensor) -> Tensor:
    return (state * key.unsqueeze(-1)).sum(-2)


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    batch, tokens, groups, width = x.shape
    if groups == heads:
        return x
    return x.unsqueeze(3).expand(batch, tokens, groups, heads // groups, width).reshape(batch, tokens, heads, width)
