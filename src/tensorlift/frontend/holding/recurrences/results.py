"""Gives a recurrence's output the form in which the function that it stands for would have returned it."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten

from tensorlift.frontend.holding.recurrences.calls import Layout
from tensorlift.frontend.loops import markers


class Result:
    def __init__(self, example: object, tokens: int, place: int, layout: Layout) -> None:
        """`example` is a real result for so many tokens, with its output at `place` among its leaves."""
        leaves, self._structure = tree_flatten(example)
        output = leaves.pop(place)
        self._tokens, self._place, self._layout, self._dtype = tokens, place, layout, output.dtype
        self._axes_in_memory = list(range(output.dim()) if output.is_contiguous() else output.dim_order())
        self._extras = [None if x is None else (x.shape, x.dtype) for x in leaves]

    def around(self, y: Tensor) -> object:
        """`y` is in standard form."""
        leaves = [extra and self._unreadable(y, *extra) for extra in self._extras]
        leaves.insert(self._place, self._stored(self._layout.from_standard(y)))
        return self._structure.unflatten(leaves)

    def _stored(self, y: Tensor) -> Tensor:
        """The caller may take a view that needs the function's own order of axes in memory."""
        y, axes = y if y.dtype == self._dtype else y.to(self._dtype), self._axes_in_memory
        if axes == sorted(axes):
            return y.contiguous()
        return y.permute(axes).contiguous().permute([axes.index(axis) for axis in range(y.dim())])

    def _unreadable(self, y: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
        """For a final state, or a weight for each pair of tokens. It is refused only if the logits depend on it."""
        sizes = [y.shape[1] if size == self._tokens else size for size in shape]
        return markers.carried(torch.zeros(sizes, dtype=dtype, device=y.device), markers.new_loop(), 0)
