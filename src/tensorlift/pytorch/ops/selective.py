"""The experts' two passes. What is wanted decides both what is computed and what is saved.

G = X·Wgᵀ     U = X·Wuᵀ     A = silu(G)·U     Y = A·Wdᵀ

The cubes are gate, up and down, or else down after one that holds gate and up together.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tensorlift.pytorch.ops.cubes import Cube, Parts
from tensorlift.pytorch.ops.grouped import Sorting, grouped_matmul
from tensorlift.pytorch.ops.rows import joined_swiglu_backward, swiglu, swiglu_backward


class Wanted(NamedTuple):
    input: bool
    cubes: Sequence[Parts]

    @property
    def gate(self) -> bool:
        """Whether dG is needed."""
        return self.input or any(self.cubes[0])

    @property
    def up(self) -> bool:
        return self.input or any(self.cubes[-2])


class Kept(NamedTuple):
    """Activations are sorted by expert. What no wanted gradient needs is None."""

    order: Any = None
    inverse: Any = None
    bounds: Any = None
    x: Any = None
    gate: Any = None
    up: Any = None
    activated: Any = None


def forward(
    x: Tensor, sorting: Sorting, cubes: Sequence[Cube], wanted: Wanted
) -> tuple[Tensor, Kept, list[Tensor | None]]:
    """Y, what is kept, and each cube's low-rank rows if those are."""
    (*inner, down), (order, inverse, bounds) = cubes, sorting
    x = _permuted(x, order)
    projected = [cube.forward(x, bounds) for cube in inner]
    gate, up = [y for y, _ in projected] if len(inner) == 2 else projected[0][0].tensor_split(2, 1)
    activated = swiglu(gate, up)
    y, narrow = down.forward(activated, bounds)

    reads_input = [parts.need_input for parts in wanted.cubes]
    below = wanted.gate or wanted.up
    kept = Kept(
        order,
        inverse,
        bounds,
        x if any(reads_input[:-1]) else None,
        gate if below else None,
        up if wanted.gate or (below and reads_input[-1]) else None,
        activated if reads_input[-1] and not below else None,
    )
    kept = kept if below or any(wanted.cubes[-1]) else Kept()
    narrows = zip([*(rows for _, rows in projected), narrow], wanted.cubes, strict=True)
    return _permuted(y, inverse), kept, [rows if parts.b else None for rows, parts in narrows]


def backward(
    dy: Tensor, kept: Kept, narrows: Sequence[Any], cubes: Sequence[Cube], wanted: Wanted, dtype: torch.dtype
) -> tuple[Tensor | None, list[Parts]]:
    """dX, and each cube's gradients in `dtype`."""
    (*inner, down), bounds, below = cubes, kept.bounds, wanted.gate or wanted.up
    if bounds is None:
        return None, [Parts()] * len(cubes)
    last = wanted.cubes[-1]
    activated = swiglu(kept.gate, kept.up) if below and last.need_input else kept.activated
    terms, of_down = down.backward(_permuted(dy, kept.order), activated, narrows[-1], bounds, last, below, dtype)
    if not below:
        return None, [Parts()] * len(inner) + [of_down]

    dactivated = grouped_matmul(terms, bounds, backward=True)
    dprojections = (
        swiglu_backward(dactivated, kept.gate, kept.up, [wanted.gate, wanted.up])
        if len(inner) == 2
        else [joined_swiglu_backward(dactivated, kept.gate, kept.up)]
    )
    terms, gradients = [], []
    for cube, dprojected, narrow, parts in zip(inner, dprojections, narrows[:-1], wanted.cubes[:-1], strict=True):
        more, found = cube.backward(dprojected, kept.x, narrow, bounds, parts, wanted.input, dtype)
        terms += more
        gradients.append(found)
    dx = _permuted(grouped_matmul(terms, bounds, backward=True), kept.inverse) if wanted.input else None
    return dx, [*gradients, of_down]


def _permuted(rows: Tensor, order: Tensor | None) -> Tensor:
    return rows if order is None else rows.index_select(0, order)
