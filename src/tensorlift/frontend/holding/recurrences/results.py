"""Gives a recurrence's output the form in which the function that it stands for would have returned it."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from tensorlift.frontend.holding.recurrences.calls import Layout
from tensorlift.frontend.loops import markers


class Result:
    def __init__(self, example: object, place: int, layout: Layout) -> None:
        """`example` is a real result, with its output at `place` among its leaves. Any other tensor is a state."""
        leaves, self._structure = tree_flatten(example)
        output = leaves.pop(place)
        self._place, self._layout, self._dtype = place, layout, output.dtype
        self._axes_in_memory = list(range(output.dim()) if output.is_contiguous() else output.dim_order())
        self._states = [None if x is None else (x.shape, x.dtype) for x in leaves]

    def around(self, y: Tensor) -> object:
        """`y` is in standard form."""
        leaves = [state and _final_state(y, *state) for state in self._states]
        leaves.insert(self._place, self._stored(self._layout.from_standard(y.to(self._dtype))))
        return self._structure.unflatten(leaves)

    def _stored(self, y: Tensor) -> Tensor:
        """The caller may take a view that needs the function's own order of axes in memory."""
        axes = self._axes_in_memory
        if axes == sorted(axes):
            return y.contiguous()
        return y.permute(axes).contiguous().permute([axes.index(axis) for axis in range(y.dim())])


def _final_state(y: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Like a loop's state after the loop, it is refused only if the model's result depends on it."""
    return markers.carried(torch.zeros(shape, dtype=dtype, device=y.device), markers.new_loop(), 0)
