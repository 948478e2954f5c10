"""Received experts: rows in any order, each through the gated MLP of the expert that its id names."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlift.errors import BadTypeError, BadValueError, TensorliftError
from tensorlift.pytorch.ops import selective
from tensorlift.pytorch.ops.checks import INTEGERS, expect, given
from tensorlift.pytorch.ops.cubes import checked_cube
from tensorlift.pytorch.ops.grouped import sort_by_expert
from tensorlift.pytorch.ops.registry import Tensors
from tensorlift.pytorch.ops.routing import combine_rows, spread_rows
from tensorlift.pytorch.ops.selective import Cubes
from tensorlift.specs import MoeReceivedSelection

Extras = Mapping[str, object] | None


def received_experts(
    x: Tensor,
    expert_ids: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    expert_start: int = 0,
    adapters: Extras = None,
    overrides: Extras = None,
) -> Tensor:
    """y [N, H] = (silu(x·gateᵀ)·(x·upᵀ))·downᵀ, with gate and up [E, I, H], and down [E, H, I].

    Row n goes through expert expert_ids[n] − expert_start. Only the operands that require a gradient get one.
    `adapters` maps "gate", "up" or "down" to a LowRank, and `overrides` to an Override.
    """
    return run_experts(x, expert_ids, {"gate": gate, "up": up, "down": down}, expert_start, adapters, overrides)


def run_experts(
    x: Tensor, expert_ids: Tensor, weights: Tensors, start: int, adapters: Extras, overrides: Extras
) -> Tensor:
    """The same, but `weights` may also be "gate_up" [E, 2·I, H] and "down", as transformers stores them."""
    cubes, tensors = _sorted(x, expert_ids, weights, start, adapters, overrides)
    return _Experts.apply(cubes, tuple(tensors), *tensors.values())


def routed_experts(
    x: Tensor, choices: Tensor, shares: Tensor, weights: Tensors, adapters: Extras, overrides: Extras
) -> Tensor:
    """Each token of x [T, H] through the experts `choices` [T, K], summed by `shares` [T, K].

    The rows are written in the experts' order, and so are never permuted.
    """
    expect("choices", choices, (x.shape[0], "K"), x, INTEGERS)
    _, places, bounds = sort_by_expert(choices.flatten(), 0, weights["down"].shape[0])
    rows = spread_rows(x, places := places.view(choices.shape))
    cubes, tensors = _checked(rows, choices.flatten(), weights, 0, adapters, overrides)
    tensors["bounds"] = bounds
    return combine_rows(_Experts.apply(cubes, tuple(tensors), *tensors.values()), places, shares)


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, cubes: Cubes, names: Sequence[str], *tensors: Tensor) -> Tensor:
        _, _, *needed = ctx.needs_input_grad
        wanted = [name for name, is_needed in zip(names, needed, strict=True) if is_needed]
        y, kept = selective.forward(cubes, dict(zip(names, tensors, strict=True)), wanted)
        ctx.save_for_backward(*kept.values())
        ctx.cubes, ctx.names, ctx.wanted, ctx.kept = cubes, names, wanted, tuple(kept)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise TensorliftError("tensorlift::received_experts has no double backward")
        found = selective.backward(ctx.cubes, dict(zip(ctx.kept, ctx.saved_tensors, strict=True)), ctx.wanted, dy)
        return None, None, *[found.get(name) for name in ctx.names]


class Saved(NamedTuple):
    """It refers to the cubes, which must not change before the backward pass."""

    cubes: Cubes
    kept: Tensors
    wanted: Sequence[str]
    down: Tensor
    rows: int


class Gradients(NamedTuple):
    input: Tensor | None
    gate: Tensor | None
    up: Tensor | None
    down: Tensor | None


@torch.no_grad()
def received_experts_forward(
    x: Tensor,
    expert_ids: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    selection: MoeReceivedSelection,
    expert_start: int = 0,
) -> tuple[Tensor, Saved]:
    """`received_experts` outside autograd. It saves what the selected gradients need, and no more."""
    if not isinstance(selection, MoeReceivedSelection):
        raise BadTypeError(f"`selection` must be a MoeReceivedSelection, not {type(selection).__name__}")
    cubes, tensors = _sorted(x, expert_ids, {"gate": gate, "up": up, "down": down}, expert_start, None, None)
    selected = dict(x=selection.input, gate=selection.gate, up=selection.up, down=selection.down)
    wanted = [name for name, is_selected in selected.items() if is_selected]
    y, kept = selective.forward(cubes, tensors, wanted)
    return y, Saved(cubes, kept, wanted, down, len(x))


@torch.no_grad()
def received_experts_backward(saved: Saved, dy: Tensor) -> Gradients:
    """The selected gradients: the input's in its own type, and the cubes' in float32."""
    if not isinstance(saved, Saved):
        raise BadTypeError(f"`saved` must come from received_experts_forward, and is {type(saved).__name__}")
    given(dy=dy)
    expect("dy", dy, (saved.rows, saved.down.shape[1]), saved.down, [saved.down.dtype])
    found = selective.backward(saved.cubes, saved.kept, saved.wanted, dy, torch.float32)
    return Gradients(input=found.get("x"), gate=found.get("gate"), up=found.get("up"), down=found.get("down"))


def _sorted(
    x: Tensor, expert_ids: Tensor, weights: Tensors, start: int, adapters: Extras, overrides: Extras
) -> tuple[Cubes, Tensors]:
    cubes, tensors = _checked(x, expert_ids, weights, start, adapters, overrides)
    order, inverse, bounds = sort_by_expert(expert_ids, start, weights["down"].shape[0])
    return cubes, dict(tensors, order=order, inverse=inverse, bounds=bounds)


def _checked(
    x: Tensor, expert_ids: Tensor, weights: Tensors, start: int, adapters: Extras, overrides: Extras
) -> tuple[Cubes, Tensors]:
    given((), x=x, expert_ids=expert_ids, **weights)
    if not isinstance(start, int):
        raise BadTypeError(f"`expert_start` must be an integer, not {type(start).__name__}")
    if not 0 <= start < 2**62:
        raise BadValueError(f"`expert_start` must be zero or more, and a 64-bit integer, not {start}")
    expect("x", x, "NH")
    expect("expert_ids", expert_ids, x.shape[:1], x, INTEGERS)
    gate = "gate_up" if "gate_up" in weights else "gate"
    expect(gate, weights[gate], ("E", "I", x.shape[1]), x, [x.dtype])
    count, rows, hidden = weights[gate].shape
    expect("up", weights.get("up"), (count, rows, hidden), x, [x.dtype])
    expect("down", weights["down"], (count, hidden, rows // 2 if gate == "gate_up" else rows), x, [x.dtype])
    for label, extras in (("adapters", adapters), ("overrides", overrides)):
        if extras is not None and not (isinstance(extras, Mapping) and all(name in weights for name in extras)):
            raise BadValueError(f"`{label}` must be a dict with keys among {', '.join(weights)}")
    tensors, adapters, overrides = dict(weights, x=x), adapters or {}, overrides or {}
    cubes = {name: checked_cube(name, tensors, start, adapters.get(name), overrides.get(name)) for name in weights}
    return cubes, tensors
