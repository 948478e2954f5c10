"""From tokens to their experts' rows and back. `places` [T, K] gives each choice of each token a row of its own."""

from typing import Any

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops import routing as kernels
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import expect, required
from tensorlift.pytorch.ops.launch import launch, threads_for, with_rows
from tensorlift.pytorch.ops.registry import Gradients, define, define_backward, differentiate


def spread_rows(x: Tensor, places: Tensor) -> Tensor:
    """rows [T·K, H], in which rows[places[t, k]] = x[t]."""
    return _SPREAD(x, places)


def combine_rows(rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    """y [T, H], in which y[t] = Σ weights[t, k]·rows[places[t, k]]."""
    return _COMBINE(rows, places, weights)


def _check(name: str, tokens: Tensor, rows: Tensor | None, places: Tensor, weights: Tensor | None) -> None:
    expect(name, tokens, "TH")
    expect("places", places, (tokens.shape[0], "K"), tokens, [torch.int64])
    expect("rows", rows, (places.numel(), tokens.shape[1]), tokens)
    expect("weights", weights, places.shape, tokens)


def _threads(places: Tensor, cols: int) -> int:
    if not torch.equal(places.flatten().sort().values, torch.arange(places.numel(), device=places.device)):
        raise BadValueError(f"`places` must name each of the {places.numel()} rows once")
    return threads_for(places.numel() * cols)


def _new_combined(rows: Tensor, places: Tensor, weights: Tensor | None) -> Tensor:
    expect("rows", rows, "NH")
    expect("places", places, "TK", rows, [torch.int64])
    _check("rows", y := rows.new_empty(places.shape[0], rows.shape[1]), rows, places, weights)
    return y


def _fill_combined(y: Tensor, rows: Tensor, places: Tensor, weights: Tensor | None) -> None:
    launch(kernels.combine_rows, _threads(places, y.shape[1]), y, with_rows(rows), places, weights)


def _new_gradients(
    dy: Tensor, rows: Tensor | None, places: Tensor, weights: Tensor | None, wanted: list[bool]
) -> Gradients:
    """The weights' gradient is float32, which autograd rounds to their type."""
    _check("dy", dy, rows, places, weights)
    required("rows", rows, wanted[1])
    return [
        dy.new_empty(places.numel(), dy.shape[1]) if wanted[0] else None,
        dy.new_empty(places.shape, dtype=torch.float32) if wanted[1] else None,
    ]


def _fill_gradients(gradients: Gradients, dy: Tensor, rows: Any, places: Tensor, weights: Tensor | None) -> None:
    threads = _threads(places, dy.shape[1])
    launch(kernels.combine_rows_backward, threads, *gradients, with_rows(dy), with_rows(rows), places, weights)


def _save(ctx: Any, y: Tensor, rows: Tensor, places: Tensor, weights: Tensor | None) -> None:
    ctx.wanted = [rows.requires_grad, weights is not None and weights.requires_grad]
    ctx.save_for_backward(rows if ctx.wanted[1] else None, places, weights)


def _gradients(ctx: Any, dy: Tensor) -> Gradients:
    drows, dweights = _backward(dy, *ctx.saved_tensors, ctx.wanted)
    return [drows, None, dweights] if ctx.wanted[1] else [drows]


def _new_spread(x: Tensor, places: Tensor) -> Tensor:
    _check("x", x, None, places, None)
    return x.new_empty(places.numel(), x.shape[1])


_COMBINE = define("combine_rows(Tensor rows, Tensor places, Tensor? weights) -> Tensor", _new_combined, _fill_combined)
_backward = define_backward(
    "combine_rows_backward(Tensor dy, Tensor? rows, Tensor places, Tensor? weights, bool[2] wanted) -> Tensor[]",
    _new_gradients,
    _fill_gradients,
)
differentiate(_COMBINE, _save, _gradients)

# Without weights, each of the two is the other's backward pass.
_SPREAD = define(
    "spread_rows(Tensor x, Tensor places) -> Tensor",
    _new_spread,
    lambda rows, x, places: _fill_gradients([rows, None], x, None, places, None),
)
differentiate(
    _SPREAD,
    lambda ctx, rows, x, places: ctx.save_for_backward(places),
    lambda ctx, drows: [combine_rows(drows, *ctx.saved_tensors)],
)
