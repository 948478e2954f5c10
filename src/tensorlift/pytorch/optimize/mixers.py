"""Takes over the delta rule and its convolution.

transformers gives each layer a wrapper of its own for every function that a hub kernel may replace. A signature
proposes what the function is, a probe confirms that, and the wrapper gets another forward.
"""

import dis
import inspect
import math
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tensorlift.errors import BadValueError, TensorliftError
from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.holding.recurrences.calls import Call, Unsuitable, eagerly
from tensorlift.frontend.holding.recurrences.forms import GatedDelta, l2_norm
from tensorlift.frontend.holding.recurrences.probes import Trial
from tensorlift.pytorch.findings import Finding, Report
from tensorlift.pytorch.notices import defined_at, leave_to_pytorch
from tensorlift.pytorch.ops.checks import unsupported
from tensorlift.pytorch.ops.conv import ACTIVATIONS, causal_conv
from tensorlift.pytorch.ops.delta import gated_delta
from tensorlift.pytorch.optimize import packing
from tensorlift.pytorch.optimize.probing import Probed, agree

_DELTA_OPERANDS = (["query", "key", "value", "g", "beta"], ["q", "k", "v", "g", "beta"])
_OP_OPTIONS = ("initial_state", "output_final_state", "use_qk_l2norm_in_kernel")
_CONV_PARAMETERS = ["hidden_states", "weight", "bias", "activation"]


def install(model: nn.Module, found: Report) -> None:
    for path, layer in model.named_modules():
        wrappers = [x for x in getattr(layer, "_kernel_funcs", {}).values() if "forward" not in vars(x)]
        if not any(_has_delta_signature(x.forward) for x in wrappers):
            _note_a_rule_without_a_seam(layer, found)
            continue
        chosen = {x: ours for x in wrappers if (ours := _replacement(_original(x)))}
        refusals = {x: reason for x, ours in chosen.items() if (reason := _refusal(_original(x), ours))}
        for wrapper, reason in refusals.items():
            found.refused[Finding(defined_at(_original(wrapper)), reason)] += 1
            leave_to_pytorch(type(layer).__name__, reason)
        # All or none, since they must agree on the states and on packing.
        if not refusals:
            packing.install(model, path)
            for wrapper, ours in chosen.items():
                wrapper.forward = MethodType(ours, wrapper)
                op = "gated_delta" if ours is delta_rule else "causal_conv"
                found.replaced[Finding(defined_at(_original(wrapper)), op)] += 1


def is_taken_over(layer: nn.Module) -> bool:
    return any(getattr(x.forward, "__func__", None) is delta_rule for x in getattr(layer, "_kernel_funcs", {}).values())


def _has_delta_signature(function: Callable[..., Any]) -> bool:
    """The op takes the function's place for every call, and callers pass its options by these names."""
    names = list(inspect.signature(function).parameters)
    return names[:5] in _DELTA_OPERANDS and "output_final_state" in names


def _note_a_rule_without_a_seam(layer: nn.Module, found: Report) -> None:
    forward = inspect.unwrap(type(layer).forward)
    if inspect.isfunction(forward) and not hasattr(layer, "_kernel_funcs"):
        for value in map(forward.__globals__.get, forward.__code__.co_names):
            if inspect.isfunction(value) and _has_delta_signature(value):
                reason = "its delta rule cannot be replaced from outside; call tensorlift.ops.gated_delta there."
                found.refused[Finding(defined_at(forward), reason)] += 1
                return leave_to_pytorch(type(layer).__name__, reason)


def _original(wrapper: nn.Module) -> Callable[..., Any]:
    """The wrapper's own forward would come back to ours."""
    return inspect.getclosurevars(type(wrapper).forward).nonlocals["func"]


def _replacement(function: Probed) -> Callable[..., Any] | None:
    if _has_delta_signature(function):
        return delta_rule
    return convolution if list(inspect.signature(function).parameters)[:4] == _CONV_PARAMETERS else None


def delta_rule(wrapper: nn.Module, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **options: Any) -> Any:
    if kind := unsupported(q, k, v, g, beta):
        leave_to_pytorch("the delta rule", f"it is given {kind}")
        return _original(wrapper)(q, k, v, g, beta, **options)
    if (sequences := options.get("seq_idx")) is not None:
        if sequences.shape != g.shape[:2]:
            raise BadValueError(f"`seq_idx` must have shape {list(g.shape[:2])}, not {list(sequences.shape)}")
        # A sequence starts by forgetting everything, which leaves the last one's state for a cache.
        g = g.masked_fill(F.pad(sequences[:, 1:] != sequences[:, :-1], (1, 0))[..., None], -math.inf)
    dtype = q.dtype
    if not dtype == k.dtype == v.dtype:
        q, k, v = q.float(), k.float(), v.float()
    bounds = options.get("cu_seqlens") if sequences is None else None
    y, state = gated_delta(q, k, v, g, beta, cu_seqlens=bounds, **{x: options[x] for x in _OP_OPTIONS if x in options})
    return y.to(dtype), state


def convolution(
    wrapper: nn.Module,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **options: Any,
) -> Tensor:
    is_plain = activation in ACTIVATIONS and options.get("dilation", 1) == 1
    if kind := unsupported(x, weight, bias) if is_plain else "a dilation, or another activation than SiLU":
        leave_to_pytorch("the convolution", f"it is given {kind}")
        return _original(wrapper)(x, weight, bias, activation, **options)
    if (sequences := options.get("seq_idx")) is not None:
        # A cache has put the first sequence's past in front.
        sequences = torch.cat([sequences[:, :1].expand(-1, max(0, x.shape[2] - sequences.shape[1])), sequences], 1)
    return causal_conv(x, weight, bias, activation, sequences)


@cache
def _refusal(theirs: Probed, ours: Probed) -> str | None:
    plain = inspect.unwrap(theirs)
    spec = inspect.getfullargspec(plain)
    options = {*spec.args[5 if ours is delta_rule else 4 :], *spec.kwonlyargs}
    reads_extras = spec.varkw and any(x.argval == spec.varkw for x in dis.get_instructions(plain))
    if reads_extras or options - ({*_OP_OPTIONS, "chunk_size"} if ours is delta_rule else {"dilation"}):
        return f"{plain.__name__} takes options that the op does not have."
    if ours is delta_rule and not all(_is_gated_delta(theirs, normalises) for normalises in (False, True)):
        return f"{plain.__name__} is not a gated delta rule: it differs from one in a probe."
    try:
        with quietly(f"{plain.__name__} fails on plain inputs"):
            same = (_same_delta_rule if ours is delta_rule else _same_convolution)(partial(ours, None), theirs)
    except TensorliftError as error:
        return str(error)
    return None if same else f"{plain.__name__} differs from the op in its results or gradients."


def _is_gated_delta(function: Probed, normalises: bool) -> bool:
    """On inputs of every size. `_same_delta_rule` checks the operands' order, the states and the gradients."""
    operands = [torch.empty(1, 2, 2, *width, dtype=torch.float32) for width in ([6], [6], [10], [], [])]
    call = Call.of(function, operands, {"use_qk_l2norm_in_kernel": True} if normalises else {})
    form = GatedDelta(6**-0.5, norm=l2_norm, eps=1e-6) if normalises else GatedDelta(6**-0.5)
    assert call is not None
    with eagerly(), suppress(Unsuitable):
        trial = Trial(call)
        return any(reading.form == form and not trial.disagreement(reading) for reading in trial.readings())
    return False


def _same_delta_rule(ours: Probed, theirs: Probed) -> bool:
    def continued(rule: Probed) -> Probed:
        rule = partial(rule, output_final_state=True, use_qk_l2norm_in_kernel=True)
        return lambda q, k, v, g, beta, state: rule(q, k, v, g, beta, initial_state=state)

    q, k = torch.randn(2, 2, 70, 2, 6).float()
    rates, beta = torch.rand(2, 2, 70, 2).float()
    v, state = torch.randn(2, 70, 2, 10).float(), torch.randn(2, 2, 6, 10).float()
    return agree(continued(ours), continued(theirs), [q, k, v, -0.2 * rates, beta, state])


def _same_convolution(ours: Probed, theirs: Probed) -> bool:
    inputs = [torch.randn(shape).float() for shape in ((2, 3, 9), (3, 4), (3,))]
    return all(agree(partial(ours, activation=x), partial(theirs, activation=x), inputs) for x in (None, "silu"))
