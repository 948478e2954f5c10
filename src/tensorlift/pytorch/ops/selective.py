"""The experts' two passes. What is wanted decides both what is computed and what is saved.

G = x·Wgᵀ     U = x·Wuᵀ     A = silu(G)·U     y = A·Wdᵀ

The cubes are "gate", "up" and "down", or else "gate_up" and "down". The tensors are theirs, "x", and the experts'
"bounds". Unless the rows are sorted by expert already, there are also their "order" and its "inverse".
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from tensorlift.pytorch.ops.cubes import Cube
from tensorlift.pytorch.ops.grouped import grouped_matmul
from tensorlift.pytorch.ops.registry import Tensors
from tensorlift.pytorch.ops.rows import joined_swiglu_backward, swiglu, swiglu_backward

Cubes = Mapping[str, Cube]


def forward(cubes: Cubes, tensors: Tensors, wanted: Collection[str]) -> tuple[Tensor, Tensors]:
    """y, and what the wanted gradients need. Activations are kept sorted by expert."""
    kept = dict(tensors)
    x = _permuted(kept.pop("x"), kept.get("order"))
    if "gate_up" in cubes:
        gate, up = cubes["gate_up"].forward(x, kept, wanted).tensor_split(2, 1)
    else:
        gate, up = cubes["gate"].forward(x, kept, wanted), cubes["up"].forward(x, kept, wanted)
    activated = swiglu(gate, up)
    y = cubes["down"].forward(activated, kept, wanted)

    below, needs_activated = _below(cubes, wanted), cubes["down"].needs_input(wanted)
    if any(cubes[name].needs_input(wanted) for name in below):
        kept["x"] = x
    if below:
        kept["G"] = gate
        if needs_activated or below != ["up"]:
            kept["U"] = up
    elif needs_activated:
        kept["A"] = activated
    return _permuted(y, kept.get("inverse")), kept if wanted else {}


def backward(
    cubes: Cubes, kept: Tensors, wanted: Collection[str], dy: Tensor, dtype: torch.dtype | None = None
) -> Tensors:
    """The wanted gradients. Those of the cubes have `dtype`, or else that of dy."""
    if not wanted:
        return {}
    below, dtype = _below(cubes, wanted), dtype or dy.dtype
    if below and cubes["down"].needs_input(wanted):
        kept = dict(kept, A=swiglu(kept["G"], kept["U"]))
    terms, found = cubes["down"].backward(_permuted(dy, kept.get("order")), kept, wanted, bool(below), dtype)
    if not below:
        return found

    dactivated = grouped_matmul(terms, kept["bounds"], backward=True)
    if "gate_up" in cubes:
        dprojections = dict(gate_up=joined_swiglu_backward(dactivated, kept["G"], kept["U"]))
    else:
        dprojections = swiglu_backward(dy=dactivated, gate=kept["G"], up=kept.get("U"), wanted=below)
    terms = []
    for name, dprojected in dprojections.items():
        more, gradients = cubes[name].backward(dprojected, kept, wanted, "x" in wanted, dtype)
        terms += more
        found.update(gradients)
    if "x" in wanted:
        found["x"] = _permuted(grouped_matmul(terms, kept["bounds"], backward=True), kept.get("inverse"))
    return found


def _below(cubes: Cubes, wanted: Collection[str]) -> list[str]:
    """The cubes before the activation, of whose results the gradients are needed."""
    return [name for name, cube in cubes.items() if name != "down" and ("x" in wanted or cube.trains(wanted))]


def _permuted(rows: Tensor, order: Tensor | None) -> Tensor:
    return rows if order is None else rows.index_select(0, order)
