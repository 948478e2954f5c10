"""A gated delta rule is held as one op: its signature proposes that, and a probe of the original confirms it."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from tensorlift.frontend.checkpoint.quiet import quietly
from tensorlift.frontend.locations import Op, source_line
from tensorlift.reference.contract import relative_rms_error
from tensorlift.reference.mixers import gated_delta
from tensorlift.reference.rows import l2_norm
from tensorlift.specs import Refusal, RefusedError

_DELTA_OPERANDS = (["query", "key", "value", "g", "beta"], ["q", "k", "v", "g", "beta"])
_L2_EPS = 1e-6
# The size of the values, the steepest decay, and the tokens. 139 pass two of the usual chunks and end inside a third.
_PROBES = {
    "ordinary": (1.0, 0.1, 139),
    "tiny": (1e-4, 1e-4, 139),
    "zero": (0.0, 0.0, 139),
    "large": (50.0, 3.0, 139),
    "steeply decaying": (1.0, 16.0, 139),
    "long": (1.0, 1e-3, 2100),
}
# The originals compute in float32.
_PROBE_TOLERANCE = 1e-4


@torch.library.custom_op("tensorlift::held_gated_delta", mutates_args=())
def held_gated_delta(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float) -> Tensor:
    return torch.from_numpy(scale * gated_delta(*(x.double().numpy() for x in (q, k, v, g, beta)))).to(v.dtype)


@held_gated_delta.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, scale: float) -> Tensor:
    return v.new_empty(v.shape)


class DeltaCall(NamedTuple):
    function: Callable[..., Any]
    options: tuple[tuple[str, object], ...]
    key_shape: tuple[int, int]
    value_shape: tuple[int, int]
    normalises: bool
    scale: float


@contextmanager
def held(function: Op) -> Iterator[None]:
    modules = list(function.modules()) if isinstance(function, torch.nn.Module) else []
    calls: dict[DeltaCall, None] = {}
    with ExitStack() as undo:

        def swap(namespace: dict[str, object], name: str, value: object) -> None:
            undo.callback(namespace.__setitem__, name, namespace[name])
            namespace[name] = value

        sources = {sys.modules.get(owner.__module__) for owner in (function, *map(type, modules))}
        for namespace in [vars(owner) for owner in (*sources, *modules) if owner is not None]:
            for name, value in list(namespace.items()):
                # transformers wraps a function that a hub kernel may replace in a module.
                callee = value.forward if isinstance(value, torch.nn.Module) else value
                if (inspect.isfunction(callee) or inspect.ismethod(callee)) and looks_like_delta_rule(callee):
                    swap(namespace, name, _holding(callee, calls))
        yield
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        for call in calls:
            confirm(call)


def looks_like_delta_rule(function: Op) -> bool:
    names = list(inspect.signature(function).parameters)
    return names[:5] in _DELTA_OPERANDS and "output_final_state" in names


def _holding(function: Op, calls: dict[DeltaCall, None]) -> Op:
    names = list(inspect.signature(function).parameters)

    def call(*args: Any, **kwargs: Any) -> object:
        given = dict(zip(names, args, strict=False)) | kwargs
        q, k, v, g, beta = (given.pop(name, None) for name in names[:5])
        plain = all(isinstance(value, bool | int | float | str | None) for value in given.values())
        tensors = all(isinstance(x, Tensor) for x in (q, k, v, g, beta)) and is_fake(v)
        if (
            not (plain and tensors)
            or given.get("output_final_state")
            or [x.dim() for x in (q, k, v, g, beta)] != [4, 4, 4, 3, 3]
        ):
            return function(*args, **kwargs)
        normalises = bool(given.get("use_qk_l2norm_in_kernel"))
        scale = k.shape[-1] ** -0.5 if given.get("scale") is None else given["scale"]
        options, key_shape, value_shape = tuple(given.items()), tuple(k.shape[2:]), tuple(v.shape[2:])
        calls[DeltaCall(function, options, key_shape, value_shape, normalises, scale)] = None
        if normalises:
            q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + _L2_EPS) for x in (q, k))
        return held_gated_delta(q, k, v, g, beta, scale), None

    return call


def confirm(call: DeltaCall) -> None:
    random = np.random.default_rng(0)
    (key_heads, key_size), (heads, value_size) = call.key_shape, call.value_shape
    # Two key heads show how value heads share them.
    heads, key_heads = heads // key_heads * min(key_heads, 2), min(key_heads, 2)
    for kind, (size, decay, tokens) in _PROBES.items():
        q, k = size * random.standard_normal((2, 1, tokens, key_heads, key_size))
        v = size * random.standard_normal((1, tokens, heads, value_size))
        rates, beta = random.random((2, 1, tokens, heads))
        # The recurrence diverges on long keys.
        k = k if call.normalises else k / max(1.0, 2 * size * key_size**0.5)
        inputs = [x.astype(np.float32).astype(np.float64) for x in (q, k, v, -decay * rates, 2 * beta)]
        with torch.no_grad(), quietly("the model's delta rule fails on plain inputs"):
            expected = call.function(*(torch.from_numpy(x).float() for x in inputs), **dict(call.options))[0].numpy()
        q, k, v, g, beta = inputs
        q, k = (l2_norm(x, _L2_EPS) if call.normalises else x for x in (q, k))
        actual = call.scale * gated_delta(q, k, v, g, beta)
        if expected.shape != actual.shape or not relative_rms_error(actual, expected) <= _PROBE_TOLERANCE:
            code = inspect.unwrap(call.function).__code__
            reason = f"not a gated delta rule: it differs from the spec's reference on {kind} inputs."
            raise RefusedError([Refusal(reason, source_line(code.co_filename, code.co_firstlineno), "GatedDeltaSpec")])
