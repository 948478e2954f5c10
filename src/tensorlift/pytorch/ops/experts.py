"""Received experts: rows in any order, each through the gated MLP of the expert that its id names."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlift.errors import BadTypeError, BadValueError, TensorliftError
from tensorlift.pytorch.ops import selective
from tensorlift.pytorch.ops.checks import INTEGERS, expect, given
from tensorlift.pytorch.ops.cubes import Cube, Parts
from tensorlift.pytorch.ops.grouped import Sorting, sort_by_expert
from tensorlift.pytorch.ops.routing import combine_rows, spread_rows
from tensorlift.pytorch.ops.selective import Kept, Wanted
from tensorlift.specs import MoeReceivedSelection

Extras = Mapping[str, Any] | None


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
    x: Tensor, expert_ids: Tensor, weights: dict[str, Tensor], start: int, adapters: Extras, overrides: Extras
) -> Tensor:
    """The same, but `weights` may also be "gate_up" [E, 2·I, H] and "down", as transformers stores them."""
    cubes = _checked(x, expert_ids, weights, start, adapters, overrides)
    return _apply(x, sort_by_expert(expert_ids, start, weights["down"].shape[0]), cubes)


def routed_experts(
    x: Tensor, choices: Tensor, shares: Tensor, weights: dict[str, Tensor], adapters: Extras, overrides: Extras
) -> Tensor:
    """Each token of x [T, H] through the experts `choices` [T, K], summed by `shares` [T, K].

    The rows are written in the experts' order, and so are never permuted.
    """
    expect("choices", choices, (x.shape[0], "K"), x, INTEGERS)
    _, places, bounds = sort_by_expert(choices.flatten(), 0, weights["down"].shape[0])
    rows = spread_rows(x, places := places.view(choices.shape))
    cubes = _checked(rows, choices.flatten(), weights, 0, adapters, overrides)
    return combine_rows(_apply(rows, Sorting(None, None, bounds), cubes), places, shares)


def _apply(x: Tensor, sorting: Sorting, cubes: Sequence[Cube]) -> Tensor:
    subsets = tuple((cube.adapted, cube.overridden) for cube in cubes)
    return _Experts.apply(subsets, *sorting, x, *[tensor for cube in cubes for tensor in cube.tensors])


class Saved(NamedTuple):
    """It refers to the cubes, which must not change before the backward pass."""

    selection: MoeReceivedSelection
    kept: Kept
    cubes: Sequence[Cube]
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
    cubes = _checked(x, expert_ids, {"gate": gate, "up": up, "down": down}, expert_start, None, None)
    y, kept, _ = selective.forward(x, sort_by_expert(expert_ids, expert_start, len(down)), cubes, _wanted(selection))
    return y, Saved(selection, kept, cubes, len(x))


@torch.no_grad()
def received_experts_backward(saved: Saved, dy: Tensor) -> Gradients:
    """The selected gradients: the input's in its own type, and the cubes' in float32."""
    if not isinstance(saved, Saved):
        raise BadTypeError(f"`saved` must come from received_experts_forward, and is {type(saved).__name__}")
    given(dy=dy)
    down = saved.cubes[-1].tensors.weight
    expect("dy", dy, (saved.rows, down.shape[1]), down, [down.dtype])
    dx, found = selective.backward(dy, saved.kept, [None] * 3, saved.cubes, _wanted(saved.selection), torch.float32)
    return Gradients(dx, *(parts.weight for parts in found))


def _wanted(selection: MoeReceivedSelection) -> Wanted:
    return Wanted(selection.input, [Parts(selection.gate), Parts(selection.up), Parts(selection.down)])


def _checked(
    x: Tensor, expert_ids: Tensor, weights: dict[str, Tensor], start: int, adapters: Extras, overrides: Extras
) -> list[Cube]:
    given((), x=x, expert_ids=expert_ids, **weights)
    if not isinstance(start, int):
        raise BadTypeError(f"`expert_start` must be an integer, not {type(start).__name__}")
    if not 0 <= start < 2**62:
        raise BadValueError(f"`expert_start` must be zero or more, and a 64-bit integer, not {start}")
    expect("x", x, "NH")
    expect("expert_ids", expert_ids, x.shape[:1], x, INTEGERS)
    first, *others = weights
    expect(first, weights[first], ("E", "I", x.shape[1]), x, [x.dtype])
    count, rows, hidden = weights[first].shape
    for name in others:
        inner = rows // 2 if len(others) == 1 else rows
        expect(name, weights[name], (count, hidden, inner) if name == "down" else (count, rows, hidden), x, [x.dtype])
    for label, extras in (("adapters", adapters), ("overrides", overrides)):
        if extras is not None and not (isinstance(extras, Mapping) and all(name in weights for name in extras)):
            raise BadValueError(f"`{label}` must be a dict with keys among {', '.join(weights)}")
    adapters, overrides = adapters or {}, overrides or {}
    return [Cube.checked(name, cube, start, adapters.get(name), overrides.get(name)) for name, cube in weights.items()]


def _by_cube(flat: Sequence[Any]) -> list[Parts]:
    size = len(Parts._fields)
    return [Parts(*flat[first : first + size]) for first in range(0, len(flat), size)]


def _cubes(tensors: Sequence[Any], subsets: Sequence[Any]) -> list[Cube]:
    return [Cube(parts, *experts) for parts, experts in zip(_by_cube(tensors), subsets, strict=True)]


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, subsets: Any, order: Any, inverse: Any, bounds: Tensor, x: Tensor, *tensors: Any) -> Tensor:
        wanted = Wanted(ctx.needs_input_grad[4], _by_cube(ctx.needs_input_grad[5:]))
        y, kept, narrows = selective.forward(x, Sorting(order, inverse, bounds), _cubes(tensors, subsets), wanted)
        ctx.save_for_backward(*kept, *narrows, *tensors)
        ctx.subsets, ctx.wanted = subsets, wanted
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            raise TensorliftError("tensorlift::received_experts has no double backward")
        saved, first, count = ctx.saved_tensors, len(Kept._fields), len(ctx.subsets)
        kept, narrows, cubes = Kept(*saved[:first]), saved[first:][:count], _cubes(saved[first + count :], ctx.subsets)
        dx, found = selective.backward(dy, kept, narrows, cubes, ctx.wanted, dy.dtype)
        return None, None, None, None, dx, *[gradient for parts in found for gradient in parts]
