"""From tokens to their experts' rows and back. `places` [T, K] gives each choice of each token a row of its own."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from tensorlift.backends.cpu.ops import routing as kernels
from tensorlift.errors import BadValueError
from tensorlift.pytorch.ops.checks import expect, required
from tensorlift.pytorch.ops.launch import launch, threads_for, with_rows
from tensorlift.pytorch.ops.registry import Gradients, Wanted, define, define_backward, differentiate


def _check(name: str, tokens: Tensor, rows: Tensor | None, places: Tensor, weights: Tensor | None) -> None:
    expect(name, tokens, "TH")
    expect("places", places, (tokens.shape[0], "K"), tokens, [torch.int64])
    expect("rows", rows, (places.numel(), tokens.shape[1]), tokens)
    expect("weights", weights, places.shape, tokens)


def _launch(emit: Callable[..., None], cols: int, places: Tensor, **operands: Tensor | None) -> None:
    if not torch.equal(places.flatten().sort().values, torch.arange(places.numel(), device=places.device)):
        raise BadValueError(f"`places` must name each of the {places.numel()} rows once")
    launch(emit, threads_for(places.numel() * cols), places=places, choices=places.shape[1], **operands)


@define
def combine_rows(rows: Tensor, places: Tensor, weights: Tensor | None) -> Iterator[Tensor]:
    """y [T, H], in which y[t] = Σ weights[t, k]·rows[places[t, k]]."""
    expect("rows", rows, "NH")
    expect("places", places, "TK", rows, [torch.int64])
    _check("rows", y := rows.new_empty(places.shape[0], rows.shape[1]), rows, places, weights)
    yield y
    _launch(kernels.combine_rows, y.shape[1], places, y=y, x=with_rows(rows), weights=weights)


@define_backward("rows", "weights")
def _combine_rows_backward(
    dy: Tensor, rows: Tensor | None, places: Tensor, weights: Tensor | None, wanted: Wanted
) -> Iterator[Gradients]:
    """The weights' gradient is float32, which autograd rounds to their type."""
    _check("dy", dy, rows, places, weights)
    required("rows", rows, "weights" in wanted)
    drows = dy.new_empty(places.numel(), dy.shape[1]) if "rows" in wanted else None
    dweights = dy.new_empty(places.shape, dtype=torch.float32) if "weights" in wanted else None
    yield dict(rows=drows, weights=dweights)
    operands = dict(dy=with_rows(dy), x=with_rows(rows), weights=weights)
    _launch(kernels.combine_rows_backward, dy.shape[1], places, dx=drows, dweights=dweights, **operands)


@define
def spread_rows(x: Tensor, places: Tensor) -> Iterator[Tensor]:
    """rows [T·K, H], in which rows[places[t, k]] = x[t]. It is the backward pass of combining without weights."""
    _check("x", x, None, places, None)
    yield (y := x.new_empty(places.numel(), x.shape[1]))
    absent = dict(x=None, weights=None, dweights=None)
    _launch(kernels.combine_rows_backward, x.shape[1], places, dx=y, dy=with_rows(x), **absent)


def _spread_gradients(dy: Tensor, places: Tensor) -> Gradients:
    return dict(x=combine_rows(dy, places, None))


differentiate(combine_rows, _combine_rows_backward, only_for=dict(rows=["weights"]))
differentiate(spread_rows, _spread_gradients)
